"""The stored form of all state but the tables' rows: trees of plain data, and their names."""

from collections.abc import Container, Iterator
from typing import Any, Union

import msgspec

from deltadeck.errors import Damaged

RNG = "_rng"
HIDDEN = "._"
"""Joins a member's name to that of a companion, which holds what its state dict leaves out."""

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
            yield from tables_in(key, (*path, None))
            yield from tables_in(item, (*path, key))
        yield from tables_in(node.metadata, (*path, "_metadata"))
    elif isinstance(node, TaggedValue):
        for number, part in enumerate(node.parts):
            yield from tables_in(part, (*path, number))


def encode(trees: dict[str, Node]) -> bytes:
    return msgspec.msgpack.encode(trees)


def decode(data: bytes) -> dict[str, Node]:
    try:
        return msgspec.msgpack.decode(data, type=dict[str, Node])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"the checkpoint's state cannot be decoded: {error}") from error
