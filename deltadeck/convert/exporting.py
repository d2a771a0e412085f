"""`deltadeck export`: chooses what goes out, and lets it appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from deltadeck.convert.stream import Summary, box_of, visible
from deltadeck.errors import ConfigError, Damaged, DeltaDeckError
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import owner
from deltadeck.store.format.records import Shard
from deltadeck.verify.checkpoints import add_recovery_hint


class Selection(NamedTuple):
    """The part of a checkpoint that is exported."""

    step: int
    names: list[str]
    trees: list[bytes]
    """The chosen rank's tree, and then those that differ from it."""
    tables: dict[str, list[Shard]]


Write = Callable[[Store, Selection, Path], None]


def export(
    store: Store, out: Path, write: Write, step: int | None, rank: int, only: Collection[str]
) -> Summary:
    def attempt(catalog: Catalog) -> Summary:
        selection = _select(catalog, step, rank, only)
        with _drafting(out) as draft:
            write(store, selection, draft)
        size = sum(box_of(shards).size for shards in selection.tables.values())
        return Summary(selection.step, selection.names, len(selection.tables), size)

    try:
        return with_catalog(store, attempt)
    except Damaged as damage:
        raise add_recovery_hint(store, damage) from damage


def _select(catalog: Catalog, step: int | None, rank: int, only: Collection[str]) -> Selection:
    checkpoint = catalog.find(step)
    manifest = catalog.manifest(checkpoint.point)
    if rank not in range(count := len(manifest.ranks)):
        raise ConfigError(f"step {checkpoint.step} has {count} rank(s), so no rank {rank}")
    trees = [nodes.decode(state.tree) for state in (manifest.ranks[rank], *manifest.ranks)]
    names = visible({name: None for tree in trees for name in tree})
    for name in set(only) - set(names):
        raise ConfigError(f'step {checkpoint.step} has no "{name}"; it has {", ".join(names)}')
    if only:
        names = [name for name in names if name in only]
        trees = [{k: v for k, v in tree.items() if owner(k) in only} for tree in trees]
    tables, prefixes = Tables(manifest), tuple(f"{name}." for name in names)
    return Selection(
        checkpoint.step,
        names,
        list(dict.fromkeys(map(nodes.encode, trees))),
        {t: tables.shards(t, rank) for t in tables.names() if f"{t}.".startswith(prefixes)},
    )


@contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """A path to write a file or a folder at, which then becomes `out`."""
    taken = ConfigError(f"{out} exists already; remove it, or give another name")
    if os.path.lexists(out):
        raise taken
    folder = out.parent / f".deltadeck-export-{secrets.token_hex(8)}"
    try:
        folder.mkdir(parents=True)
        yield (draft := folder / out.name)
        try:  # A rename overwrites, so first take the name in a way that cannot.
            out.mkdir() if draft.is_dir() else out.touch(exist_ok=False)
        except FileExistsError:
            raise taken from None
        draft.replace(out)
    except OSError as error:
        raise DeltaDeckError(f"cannot write {out}: {error.strerror}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
