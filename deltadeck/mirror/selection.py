"""Which of a checkpoint's tensors are served. Optimizer state never is."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from deltadeck.errors import StateError
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Dict, Node, Table, TaggedValue
from deltadeck.store.format.records import Manifest, Shard


def matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(name == p or fnmatchcase(name, p) for p in patterns)


def served(manifest: Manifest, patterns: Sequence[str]) -> dict[str, list[Shard]]:
    """The shards of each tensor. One that differs from rank to rank is rank 0's, as in `load`."""
    names: set[str] = set()
    for tree in {state.tree for state in manifest.ranks}:
        for member, node in nodes.decode(tree).items():
            names.update(_outside_optimizers(node) if member != nodes.RNG else ())
    tables, found = Tables(manifest), {}
    for name in tables.names():
        if name in names and matches(name, patterns):
            with suppress(StateError):  # It differs among other ranks, and rank 0 has none.
                found[name] = sorted(tables.shards(name), key=lambda shard: shard.box)
    return found


def _outside_optimizers(node: Node) -> Iterator[str]:
    if isinstance(node, Table):
        yield node.name
    elif isinstance(node, TaggedValue) or (isinstance(node, Dict) and not _is_optimizer(node)):
        for child in node.parts if isinstance(node, TaggedValue) else node.values:
            yield from _outside_optimizers(child)


def _is_optimizer(node: Dict) -> bool:
    """By its form, so that one inside another object is found too. TorchRec's has only `state`."""
    match node.keys, node.values:
        case ["state"], [Dict(values=states)]:
            return all(isinstance(state, Dict) for state in states)
    return "param_groups" in node.keys
