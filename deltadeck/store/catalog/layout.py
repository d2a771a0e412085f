"""A checkpoint's layout says which rank stored which shard. It has no chunks, so it is small."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from deltadeck.store.catalog.indexes import IndexReader
from deltadeck.store.format import index, nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.index import Entry, Index, Tree

_SAMPLES = 2
"""Two ranks' trees nearly always show why state that differs cannot go to other ranks."""


class Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A shard of a table, and the rank and name under which its rows are stored."""

    dtype: str
    shape: tuple[int, ...]
    box: Box
    rank: int
    name: str


class Variants(msgspec.Struct, array_like=True):
    """The different trees that ranks saved under one name."""

    trees: list[bytes] = []
    complete: bool = True
    """If not, there are more, and none of those has a sharded tensor."""


class Layout(msgspec.Struct, frozen=True):
    tables: dict[str, list[Place]]
    trees: dict[str, Variants]


def layout_of(reader: IndexReader, last_indexes: Iterable[Index]) -> Layout:
    """The layout, from each rank's last index in turn."""
    tables: dict[str, dict[Place, None]] = defaultdict(dict)
    trees: dict[str, Variants] = defaultdict(Variants)
    own: dict[str, list[int]] = {}
    seen: set[tuple[str, Tree | str]] = set()
    for rank, last in enumerate(last_indexes):
        entries = reader.schema(last).entries
        numbers: Iterable[int] = range(len(entries))
        if isinstance(last.schema, str):  # A copy of a whole table is the same on every rank.
            if last.schema in own:
                numbers = {*own[last.schema], *(n for n in last.boxes if n < len(entries))}
            else:
                own[last.schema] = [n for n in numbers if not entries[n].copy_of]
        for number in numbers:
            tables[entries[number].name][_place(last, number, entries[number], rank)] = None
        for name, tree in last.trees.items():
            variants = trees[name]
            if name == nodes.RNG:  # Each rank reads its own.
                variants.complete = False
            if name == nodes.RNG or (name, tree) in seen:
                continue
            data = reader.tree(tree)
            if len(variants.trees) < _SAMPLES or _is_spread(name, data):
                seen.add((name, tree))
                variants.trees.append(data)
            else:
                variants.complete = False
    return Layout({name: list(places) for name, places in tables.items()}, dict(trees))


def _place(last: Index, number: int, entry: Entry, rank: int) -> Place:
    origin = entry.copy_of or (rank, entry.name)
    return Place(entry.dtype, entry.shape, last.box(number, entry), *origin)


def _is_spread(name: str, data: bytes) -> bool:
    """Whether a tree may list entries that other ranks lack, and that a restore hands to them."""
    tree = nodes.decode(index.join_trees({name: data})).get(name)
    return b"Scattered" in data or any(table.sharded for table, _ in nodes.tables_in(tree, ()))
