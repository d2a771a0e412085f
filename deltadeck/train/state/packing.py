"""Stores large Python values as tables of bytes, so that only what changed of them is written.

A value is encoded as MessagePack and cut into rows. One that has not changed gives the same rows,
and one that has grown at its end gives the same rows and some more.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Dict, Node, Path, Table, TaggedValue

MANY_ITEMS = 4096
"""A container with fewer items is flattened before its size is judged."""
LARGE_BYTES = 64 << 10
_ROW_BYTES = 1024
_SCALARS = {str, int, float, bool, bytes, type(None)}
_DESCRIPTIONS = {"param_groups", "_metadata"}
"""Keys whose values describe a module or an optimizer. Restores read those before any table."""

AddTable = Callable[[torch.Tensor, Path], Table]
_encoder = msgspec.msgpack.Encoder()


def pack_container(value: Collection[Any], kind: str, path: Path, table: AddTable) -> Node:
    """The packed form of a large container of plain data, made without a loop in Python.

    Returns None for any other container.
    """
    if not _DESCRIPTIONS.isdisjoint(path):
        return None
    if isinstance(value, dict):
        if not (_types(value) <= _SCALARS and _all_plain(value.values())):
            return None
        # The encoder would ignore the order that an OrderedDict keeps apart from its entries.
        value = dict(value.items()) if kind == "OrderedDict" else value
    elif isinstance(value, set | frozenset):
        if _types(value) not in ({int}, {str}, {bytes}):
            return None
        value = sorted(value)  # So that equal sets on different ranks give equal rows.
    elif not _all_plain(value):
        return None
    data = bytearray()
    try:
        _encoder.encode_into(value, data)
    except (OverflowError, UnicodeEncodeError):
        return None
    return _packed(data, kind, path, table) if len(data) >= LARGE_BYTES else None


def pack_tree(node: Node, path: Path, table: AddTable) -> Node:
    """The same tree, with its large branches packed where they hold no tensor."""
    if isinstance(node, Table) or not _DESCRIPTIONS.isdisjoint(path):
        return node
    data = bytearray()
    _encoder.encode_into(node, data)
    if len(data) < LARGE_BYTES:
        return node
    children = _children(node)
    # Large children are packed apart, so that a change beside them does not shift their rows.
    sizes = (
        [len(_encoder.encode(child)) for child in children] if len(children) < MANY_ITEMS else []
    )
    large = sum(size for size in sizes if size >= LARGE_BYTES)
    if len(data) - large >= LARGE_BYTES and not _must_stay(node, data):
        return _packed(data, "tree", path, table)
    if isinstance(node, Dict):
        names = (key if type(key) in _SCALARS else number for number, key in enumerate(node.keys))
        values = zip(names, node.values, strict=True)
        return replace(node, values=[pack_tree(v, (*path, name), table) for name, v in values])
    if isinstance(node, TaggedValue):
        parts = enumerate(node.parts)
        return replace(node, parts=[pack_tree(part, (*path, n), table) for n, part in parts])
    return node


def _children(node: Node) -> list[Node]:
    if isinstance(node, Dict):
        return node.values
    return node.parts if isinstance(node, TaggedValue) else []


def _must_stay(node: Node, encoded: bytearray) -> bool:
    """Whether a restore must see into a tree before it reads rows: for a tensor, or other ranks."""
    if b"table" not in encoded and b"Scattered" not in encoded:
        return False
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, Table) or (isinstance(node, Dict) and node.kind == "Scattered"):
            return True
        pending += _children(node)
        if isinstance(node, Dict):
            pending += [*node.keys, node.metadata]
    return False


def _types(items: Iterable[Any]) -> set[type]:
    return set(map(type, items))


def _all_plain(items: Collection[Any]) -> bool:
    """Whether MessagePack returns all of these with their own types. Checked level by level."""
    kinds = _types(items) - _SCALARS
    if not kinds or not kinds <= {list, dict}:
        return not kinds
    lists = [item for item in items if type(item) is list] if list in kinds else []
    dicts = [item for item in items if type(item) is dict] if dict in kinds else []
    inner = chain.from_iterable(chain(lists, map(dict.values, dicts)))
    return _types(chain.from_iterable(dicts)) <= _SCALARS and _all_plain(list(inner))


def _packed(data: bytearray, kind: str, path: Path, table: AddTable) -> Node:
    length = len(data)
    data += bytes(-length % _ROW_BYTES)
    rows = torch.frombuffer(data, dtype=torch.uint8).view(-1, _ROW_BYTES)
    return TaggedValue("packed", [table(rows, (*path, nodes.PACKED)), length, kind])
