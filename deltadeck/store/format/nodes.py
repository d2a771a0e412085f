"""The stored form of all state but the tables' rows: trees of plain data, and their names."""

from collections.abc import Callable, Container, Iterator
from typing import Any, Union

import msgspec

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Bytes

RNG = "_rng"
HIDDEN = "._"
"""Joins a member's name to that of a companion, which holds what its state dict leaves out."""

PACKED = "#packed"
"""Ends the name of a table that holds the bytes of a large Python value, and is no tensor."""
SEQUENCE_KINDS = ("list", "tuple", "set", "frozenset")

Path = tuple[Any, ...]


class Table(msgspec.Struct, frozen=True, array_like=True, tag="table"):
    """Stands for a tensor whose rows are stored under this name."""

    name: str
    sharded: bool = False
    on_gpu: bool = False


class Blob(msgspec.Struct, frozen=True, array_like=True, tag="blob"):
    data: bytes


class Dict(msgspec.Struct, frozen=True, array_like=True, tag="dict"):
    kind: str
    keys: list["Node"]
    values: list["Node"]
    metadata: "Node" = None
    """A module's `_metadata`, from which `load_state_dict` reads versions."""


class TaggedValue(msgspec.Struct, frozen=True, array_like=True, tag="made"):
    """A value that `deltadeck.train.state.tree` makes from these parts, by its kind."""

    kind: str
    parts: list["Node"]


Node = Union[None, bool, int, float, str, Table, Blob, Dict, TaggedValue]  # noqa: UP007


def owner(name: str) -> str:
    """The name in the user's state that a tree belongs to."""
    return name.partition(HIDDEN)[0]


def is_users(name: str) -> bool:
    """Whether the user gave this name, and not the Checkpointer."""
    return name != RNG and HIDDEN not in name


def is_packed(name: str) -> bool:
    """Whether this table holds a large Python value."""
    return "." + PACKED in name


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def table_name(path: Path, taken: Container[str]) -> str:
    name = plain = dotted(path)
    twins = 1
    while name in taken:  # {"a.b": x, "a": {"b": y}}, or the keys 0 and "0"
        twins += 1
        name = f"{plain}#{twins}"
    return name


def tables_in(node: Node, path: Path) -> Iterator[tuple[Table, Path]]:
    if isinstance(node, Table):
        yield node, path
    elif isinstance(node, Dict):
        for key, item in zip(node.keys, node.values, strict=False):
            if type(key) is not str:
                yield from tables_in(key, (*path, None))
            if type(item) is Table:
                yield item, (*path, key)
            elif type(item) is not int:
                yield from tables_in(item, (*path, key))
        yield from tables_in(node.metadata, (*path, "_metadata"))
    elif isinstance(node, TaggedValue):
        for number, part in enumerate(node.parts):
            yield from tables_in(part, (*path, number))


def unpack(kind: Node, length: Node, rows: Bytes) -> Any:
    """What a packed value's table holds: a node for the kind "tree", and else plain data."""
    if type(length) is not int or not 0 <= length <= len(rows):
        raise Damaged(f"a packed value of {length!r:.30} bytes is in a table of {len(rows):,}")
    expected: Any = Node if kind == "tree" else list if kind in SEQUENCE_KINDS else dict
    try:
        value = msgspec.msgpack.decode(memoryview(rows)[:length], type=expected)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, TypeError) as error:
        raise Damaged(f"a packed value cannot be decoded: {error}") from error
    return value


def expand(node: Node, read: Callable[[Table], Bytes]) -> Node:
    """The same tree with ordinary nodes in place of packed values. `read` gives a table's bytes."""
    if isinstance(node, Dict):
        keys, values = ([expand(item, read) for item in side] for side in (node.keys, node.values))
        return Dict(node.kind, keys, values, expand(node.metadata, read))
    if not isinstance(node, TaggedValue):
        return node
    if node.kind != "packed":
        return TaggedValue(node.kind, [expand(part, read) for part in node.parts])
    match node.parts:
        case [Table() as table, length, str(kind)]:
            value = unpack(kind, length, read(table))
            return value if kind == "tree" else _plain_node(value, kind)
    raise Damaged("the checkpoint holds an impossible packed value")


def _plain_node(value: Any, kind: str | None = None) -> Node:
    if type(value) is dict:
        keys, values = ([_plain_node(item) for item in side] for side in (value, value.values()))
        return Dict(kind or "dict", keys, values)
    if type(value) is list:
        return TaggedValue(kind or "list", [_plain_node(item) for item in value])
    if type(value) is bytes:
        return Blob(value)
    if not isinstance(value, bool | int | float | str | None):
        raise Damaged(f"a packed value holds a {type(value).__name__}")
    return value


def encode(trees: dict[str, Node]) -> bytes:
    return msgspec.msgpack.encode(trees)


def decode(data: bytes) -> dict[str, Node]:
    try:
        return msgspec.msgpack.decode(data, type=dict[str, Node])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"the checkpoint's state cannot be decoded: {error}") from error
