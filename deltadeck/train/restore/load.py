"""`deltadeck.load`: a checkpoint as plain state dicts, with no model."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from more_itertools import map_reduce
from msgspec.structs import replace

from deltadeck.errors import ConfigError, Damaged
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog.catalog import Catalog, check_step, with_catalog
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Dict, Node
from deltadeck.train.process import collector_paused
from deltadeck.train.restore import advice
from deltadeck.train.restore.patterns import check_patterns, matching
from deltadeck.train.restore.source import Choice, Source
from deltadeck.train.restore.values import read_tensors
from deltadeck.train.state import tree
from deltadeck.verify import id_order
from deltadeck.verify.checkpoints import add_recovery_hint
from deltadeck.verify.tables import id_map_order


@collector_paused()
def load(
    uri: Uri, step: int | str | None = None, *, only: Iterable[str] | None = None, rank: int = 0
) -> dict[str, Any]:
    """A checkpoint as `{name: state dict or tensor}`, on the CPU. Sharded tensors come whole.

    Args:
        uri: The run's store.
        step: A step or a tag. By default, the newest checkpoint.
        only: Globs or prefixes of dotted names, such as "model". Nothing else is read.
        rank: Whose state to return, where it differs from rank to rank.
    """
    store, step = open_store(uri), check_step(step)
    patterns = None if only is None else check_patterns(only, "only")
    try:
        return with_catalog(store, lambda catalog: _load(catalog, step, patterns, rank))
    except Damaged as damage:
        raise add_recovery_hint(store, damage) from damage


def _load(
    catalog: Catalog, step: int | str | None, patterns: tuple[str, ...] | None, rank: int
) -> dict[str, Any]:
    store, choice = catalog.store, Choice.of(catalog, step)
    if rank not in range(count := choice.checkpoint.ranks):
        raise ConfigError(f"step {choice.checkpoint.step} has {count} rank(s), so no rank {rank}")
    source = Source(choice, rank, store)
    trees = {name: source.tree(name) for name in source.names() if nodes.is_users(name)}
    if patterns is not None:
        trees = _select(trees, patterns, source.step)
    tensors = read_tensors(store, source, trees, show=True)
    for prefix, names in map_reduce(tensors, id_order.map_prefix).items():
        if prefix:
            columns = (source.shards(prefix + own) for own in (id_order.IDS, id_order.ROWS))
            order = torch.from_numpy(id_map_order(store, *columns))
            tensors |= {name: tensors[name][order] for name in names}
    return {
        name: tree.unflatten(node, lambda table: tensors[table.name], stand_ins=True)
        for name, node in trees.items()
    }


def _select(trees: dict[str, Node], patterns: tuple[str, ...], step: int) -> dict[str, Node]:
    names = [found for name, node in trees.items() for found in _names(node, name)]
    wanted: set[str] = set()
    for pattern in patterns:
        if not (found := matching(pattern, names)):
            has = advice.nearest(pattern, names)
            raise ConfigError(f'only="{pattern}" matches nothing; step {step} has {has}')
        wanted.update(found)
    kept = {name: _keep(node, name, wanted) for name, node in trees.items()}
    return {name: found[0] for name, found in kept.items() if found}


def _names(node: Node, name: str) -> Iterator[str]:
    """The dotted names of a tree, and of the entries of its dicts at any depth."""
    yield name
    if isinstance(node, Dict):
        for key, value in zip(node.keys, node.values, strict=False):
            yield from _names(value, f"{name}.{key}")


def _keep(node: Node, name: str, wanted: set[str]) -> list[Node]:
    """The tree with only its wanted entries, or nothing if it has none."""
    if name in wanted:
        return [node]
    if not isinstance(node, Dict):
        return []
    pairs = zip(node.keys, node.values, strict=False)
    kept = [(key, own) for key, value in pairs for own in _keep(value, f"{name}.{key}", wanted)]
    keys, values = [key for key, _ in kept], [value for _, value in kept]
    return [replace(node, keys=keys, values=values)] if kept else []
