"""A checkpoint's layout says which rank stored which shard. It has no chunks, so it is small."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec
from more_itertools import chunked

from deltadeck.store.catalog.indexes import IndexReader
from deltadeck.store.format import index, layers, nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.index import Entry, Index, Tree

_GROUP_PLACES = 16
_SAMPLES = 2
"""Two ranks' trees nearly always show why state that differs cannot go to other ranks."""


class Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A shard of a table, and the rank and name under which its rows are stored."""

    dtype: str
    shape: tuple[int, ...]
    box: Box
    rank: int
    name: str


class _Group(msgspec.Struct, frozen=True, array_like=True):
    """Some places that lie between two rows, encoded until they are needed."""

    low: int
    high: int
    places: bytes


class Placement(msgspec.Struct, frozen=True, array_like=True):
    """Where a table's shards are. Finding a few costs little, however many there are."""

    dtype: str
    shape: tuple[int, ...]
    whole: bool
    """Whether the shards make up one table, and not another tensor on each rank."""
    first: list[Place]
    others: list[_Group]

    @classmethod
    def of(cls, places: list[Place]) -> "Placement":
        dtype, shape = places[0].dtype, places[0].shape
        whole = sum(place.box.size for place in places) == layers.whole_of(shape, dtype).size
        whole &= all(place.dtype == dtype and place.shape == shape for place in places)
        others = [
            _Group(*_rows_of([place.box for place in group]), msgspec.msgpack.encode(group))
            for group in chunked(places[_GROUP_PLACES:], _GROUP_PLACES)
        ]
        return cls(dtype, shape, whole, places[:_GROUP_PLACES], others)

    def places(self, within: Sequence[Box] | None = None) -> list[Place]:
        """All of them, or those that meet one of some boxes."""
        found, groups = self.first.copy(), self.others
        if groups and within is not None:
            low, high = _rows_of(within)
            groups = [group for group in groups if group.low <= high and low <= group.high]
        for group in groups:
            found += _decode_places(group.places)
        if within is None:
            return found
        return [p for p in found if any(p.box == box or p.box.overlap(box).size for box in within)]


_decode_places = msgspec.msgpack.Decoder(list[Place]).decode


def _rows_of(boxes: Sequence[Box]) -> tuple[int, int]:
    low = min((box.row for box in boxes), default=0)
    return low, max((box.row + box.rows for box in boxes), default=0)


class Variants(msgspec.Struct, array_like=True):
    """The different trees that ranks saved under one name."""

    trees: list[bytes] = []
    complete: bool = True
    """If not, there are more, and none of those has a sharded tensor."""


class Layout(msgspec.Struct, frozen=True):
    tables: dict[str, Placement]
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
    return Layout(
        {name: Placement.of(list(places)) for name, places in tables.items()}, dict(trees)
    )


def _place(last: Index, number: int, entry: Entry, rank: int) -> Place:
    origin = entry.copy_of or (rank, entry.name)
    return Place(entry.dtype, entry.shape, last.box(number, entry), *origin)


def _is_spread(name: str, data: bytes) -> bool:
    """Whether a tree may list entries that other ranks lack, and that a restore hands to them."""
    tree = nodes.decode(index.join_trees({name: data})).get(name)
    return b"Scattered" in data or any(table.sharded for table, _ in nodes.tables_in(tree, ()))
