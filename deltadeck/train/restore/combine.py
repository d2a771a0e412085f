"""One tree from the trees of all ranks: for `load`, and for restoring onto other ranks."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from deltadeck.errors import StateError
from deltadeck.store.format.nodes import Dict, Node, Path, Table, TaggedValue, dotted, tables_in


def combine(nodes: Sequence[Node], own: bool, path: Path) -> Node:
    """Ranks list only the sharded tensors that they hold a piece of; this tree lists all.

    With `own`, all else is as in the first tree. Without, the trees must agree on it.
    """
    first = nodes[0]
    dicts = [node for node in nodes if isinstance(node, Dict)]
    if len(nodes) == 1:
        return first
    if isinstance(first, Dict) and (own or len(dicts) == len(nodes)):
        return _combine_dicts(dicts, own, path)
    alike = [
        n
        for n in nodes
        if isinstance(n, TaggedValue) and isinstance(first, TaggedValue) and _like(n, first)
    ]
    if isinstance(first, TaggedValue) and (own or len(alike) == len(nodes)):
        columns = enumerate(zip(*(node.parts for node in alike), strict=True))
        return replace(first, parts=[combine(parts, own, (*path, n)) for n, parts in columns])
    if own or len({_identity(node) for node in nodes}) == 1:
        return first
    raise _differs(path)


def _combine_dicts(dicts: list[Dict], own: bool, path: Path) -> Dict:
    entries: dict[bytes, tuple[Node, list[Node]]] = {}
    for node in dicts:
        for key, value in zip(node.keys, node.values, strict=False):
            entries.setdefault(_identity(key), (key, []))[1].append(value)
    keys, values = [], []
    for number, (key, found) in enumerate(entries.values()):
        value = combine(found, own, (*path, key))
        needed = number < len(dicts[0].keys) if own else len(found) == len(dicts)
        sharded = [table.sharded for table, _ in tables_in(value, ())]
        if needed or any(sharded) or (dicts[0].kind == "Scattered" and not sharded):
            keys.append(key)
            values.append(value)
        elif not own:
            raise _differs((*path, key))
    return replace(dicts[0], keys=keys, values=values)


def prune(node: Node, foreign: Callable[[Table], bool]) -> Node:
    """Drop the entries that hold only other ranks' tensors."""
    if isinstance(node, TaggedValue):
        return replace(node, parts=[prune(part, foreign) for part in node.parts])
    if not isinstance(node, Dict):
        return node
    keys, values = [], []
    for key, value in zip(node.keys, node.values, strict=False):
        if not (isinstance(value, Table) and foreign(value)):
            kept = prune(value, foreign)
            emptied = isinstance(kept, Dict) and kept != value and not kept.keys
            if not emptied or key == "state":  # An optimizer needs that key, even if empty.
                keys.append(key)
                values.append(kept)
    return replace(node, keys=keys, values=values)


def _like(node: TaggedValue, other: TaggedValue) -> bool:
    return (node.kind, len(node.parts)) == (other.kind, len(other.parts))


def _identity(node: Node) -> bytes:
    return msgspec.msgpack.encode(node.name if isinstance(node, Table) else node)


def _differs(path: Path) -> StateError:
    return StateError(
        f"{dotted(path)} differs from rank to rank, so it fits only the ranks that saved it;"
        f' restore on those, or exclude "{path[0]}"'
    )
