"""`deltadeck export`: chooses what goes out, and lets it appear whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deltadeck.convert.stream import Summary, visible
from deltadeck.errors import ConfigError, Damaged, DeltaDeckError
from deltadeck.store.backends import files
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.catalog.readers import reading
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Node, Table
from deltadeck.store.format.records import Shard
from deltadeck.train.restore.source import Choice, Source
from deltadeck.verify.checkpoints import add_recovery_hint
from deltadeck.verify.tables import box_of, read_tables


class Selection(NamedTuple):
    """The part of a checkpoint that is exported."""

    step: int
    names: list[str]
    trees: dict[str, Node]
    """The chosen rank's state with the sharded tensors of all ranks, and nothing packed."""
    tables: dict[str, list[Shard]]


Write = Callable[[Store, Selection, Path], None]


def export(
    store: Store, out: Path, write: Write, step: int | str | None, rank: int, only: Collection[str]
) -> Summary:
    def attempt(catalog: Catalog) -> Summary:
        choice = Choice.of(catalog, step)
        with _drafting(out) as draft, reading(store, choice.checkpoint, choice.version):
            selection = _select(store, choice, rank, only)
            write(store, selection, draft)
        size = sum(box_of(shards).size for shards in selection.tables.values())
        return Summary(selection.step, selection.names, len(selection.tables), size)

    try:
        return with_catalog(store, attempt)
    except Damaged as damage:
        raise add_recovery_hint(store, damage) from damage


def _select(store: Store, choice: Choice, rank: int, only: Collection[str]) -> Selection:
    def packed_bytes(table: Table) -> memoryview:
        shards = source.shards(table.name)
        rows = np.empty(((box := box_of(shards)).rows, box.width), np.uint8)
        read_tables(store, [(shards, rows)])
        return rows.reshape(-1).data

    source = Source(choice, rank, store)
    if rank not in range(source.ranks):
        raise ConfigError(f"step {source.step} has {source.ranks} rank(s), so no rank {rank}")
    names = visible(source.names())
    for name in set(only) - set(names):
        raise ConfigError(f'step {source.step} has no "{name}"; it has {", ".join(names)}')
    chosen = [name for name in source.names() if not only or nodes.owner(name) in only]
    trees = {name: nodes.expand(source.tree(name), packed_bytes) for name in chosen}
    tables = (table.name for node in trees.values() for table, _ in nodes.tables_in(node, ()))
    shards = {name: source.shards(name) for name in tables}
    return Selection(source.step, visible(chosen), trees, shards)


@contextmanager
def _drafting(out: Path) -> Iterator[Path]:
    """Yield a path to write a file or a folder at, which then becomes `out`."""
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
        with files.open_folder(out.parent) as parent:
            files.sync_folder(parent)
    except OSError as error:
        raise DeltaDeckError(f"cannot write {out}: {error.strerror}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
