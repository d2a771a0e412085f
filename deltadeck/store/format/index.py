"""An index is one rank's stored description of a checkpoint: a commit, or a merge's output.

It lists only the shards that changed, with their chunks in columns. Names, shapes and large trees
are objects of their own, which ranks and checkpoints share.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from deltadeck.errors import Damaged
from deltadeck.store.format import keys, layers
from deltadeck.store.format.geometry import DTYPES, Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import MALFORMED, Chunk, Commit, Count, Shard, Time


class Totals(msgspec.Struct, frozen=True):
    """What a commit says of itself. Summed over the ranks, this is a checkpoint's root."""

    step: Count
    time: Time
    keep: bool
    written: Count
    size: Count
    deltas: Count
    metrics: dict[str, float]


class Entry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The table that one shard belongs to."""

    name: str
    dtype: str
    shape: Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
    copy_of: tuple[Count, str] | None

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.name} has an impossible type")


class Schema(msgspec.Struct, frozen=True):
    entries: list[Entry]


class Tree(msgspec.Struct, frozen=True):
    """One name's part of the state's tree, as `nodes` encodes it."""

    data: bytes


class Changes(msgspec.Struct, frozen=True, array_like=True):
    """The shards that differ from the checkpoint before, in columns."""

    shard: list[Count]
    digest: list[int]
    extends: list[bool]
    written: list[Count]
    chunks: list[Count]
    """How many of the index's chunks, in order, are this shard's."""


class Chunks(msgspec.Struct, frozen=True, array_like=True):
    """Chunks in columns. `object` counts in the index's list of objects."""

    object: list[Count]
    offset: list[Count]
    start: list[Count]
    stop: list[Count]
    count: list[Count]
    sparse: list[bool]


class Index(msgspec.Struct, frozen=True):
    totals: Totals | None
    """None in a merge's output."""
    schema: Schema | str
    """The schema itself, or the name of the object that holds it. Likewise each tree."""
    trees: dict[str, Tree | str]
    boxes: dict[Count, Box]
    """By their numbers, the shards that are not whole tables."""
    changes: Changes
    objects: list[str]
    chunks: Chunks

    def references(self) -> list[str]:
        """The objects that hold its schema and trees."""
        return [key for key in (self.schema, *self.trees.values()) if isinstance(key, str)]

    def box(self, number: int, entry: Entry) -> Box:
        return self.boxes.get(number) or layers.whole_of(entry.shape, entry.dtype)


class Resolved(NamedTuple):
    """A rank's shards with all their chunks, and the last index that went into them."""

    shards: list[Shard]
    last: Index


def from_commit(commit: Commit, point: Point, before: Sequence[Shard] = ()) -> Index:
    """A commit as an index that refers to no other record.

    It leaves out the shards that are as in `before`, which are those of the rank's last commit.
    """
    shards = commit.state.shards
    old = dict(zip(layers.places(s.name for s in before), before, strict=True))
    places = layers.places(shard.name for shard in shards)
    changed = [n for n, place in enumerate(places) if _differs(old.get(place), shards[n])]
    size = sum(shard.box.size for shard in shards if not shard.copy_of)
    deltas = layers.delta_bytes(shards)
    totals = Totals(
        commit.step, commit.time, commit.keep, commit.written, size, deltas, commit.metrics
    )
    return replace(from_shards(shards, commit.state.tree, point, changed), totals=totals)


def from_shards(
    shards: Sequence[Shard], tree: bytes, point: Point, changed: Sequence[int]
) -> Index:
    """An index that lists the shards numbered in `changed`, and has no totals."""
    try:
        schema = Schema([Entry(s.name, s.dtype, s.shape, s.copy_of) for s in shards])
        members = msgspec.msgpack.decode(tree, type=dict[str, msgspec.Raw])
    except (*MALFORMED, ValueError) as error:
        raise Damaged(f"the checkpoint's state cannot be decoded: {error}") from error
    trees: dict[str, Tree | str] = {name: Tree(bytes(data)) for name, data in members.items()}
    boxes = {n: s.box for n, s in enumerate(shards) if s.box != layers.whole_of(s.shape, s.dtype)}
    own = keys.part(point, 0, 0).partition("-r")[0] + "-r"
    written = {
        n: shards[n].box.width * sum(c.count for c in shards[n].chunks if c.object.startswith(own))
        for n in changed
    }
    return Index(None, schema, trees, boxes, *_columns(shards, written))


def whole(state: Resolved) -> Index:
    """An index that gives these shards with no earlier one."""
    written = rows_written(state.last)
    stored = {n: written.get(n, 0) for n, s in enumerate(state.shards) if not s.copy_of}
    changes, objects, chunks = _columns(state.shards, stored)
    return replace(state.last, totals=None, changes=changes, objects=objects, chunks=chunks)


def rows_written(index: Index) -> dict[int, int]:
    return dict(zip(index.changes.shard, index.changes.written, strict=False))


def join_trees(trees: Mapping[str, bytes]) -> bytes:
    return msgspec.msgpack.encode({name: msgspec.Raw(data) for name, data in trees.items()})


def resolve(before: Resolved | None, index: Index, schema: Schema, source: str) -> Resolved:
    """Lay an index on the state before it. `source` names the index in errors."""
    entries, changed = schema.entries, changed_shards(index, schema, source)
    if before and (before.last.schema, before.last.boxes) == (index.schema, index.boxes):
        shards = before.shards.copy()
        for number, shard in changed.items():
            shards[number] = layers.lay_on(shards[number], shard, source)
        return Resolved(shards, index)
    earlier = before.shards if before else []
    by_place = dict(zip(layers.places(s.name for s in earlier), earlier, strict=True))
    shards = []
    for number, place in enumerate(layers.places(entry.name for entry in entries)):
        old, entry = by_place.get(place), entries[number]
        shard = changed.get(number) or Shard(
            *(entry.name, entry.dtype, entry.shape, index.box(number, entry)),
            digest=old.digest if old and not entry.copy_of else 0,
            chunks=[],
            extends=not entry.copy_of,
            copy_of=entry.copy_of,
        )
        shards.append(layers.lay_on(old, shard, source))
    return Resolved(shards, index)


def _differs(old: Shard | None, shard: Shard) -> bool:
    if shard.copy_of:
        return False
    return bool(shard.chunks) or not shard.extends or old is None or old.digest != shard.digest


def _columns(shards: Sequence[Shard], written: dict[int, int]) -> tuple[Changes, list[str], Chunks]:
    listed = [shards[number] for number in written]
    chunks = [chunk for shard in listed for chunk in shard.chunks]
    names, *columns = map(list, zip(*map(astuple, chunks), strict=True)) if chunks else [[]] * 6
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    changes = Changes(
        list(written),
        [shard.digest for shard in listed],
        [shard.extends for shard in listed],
        list(written.values()),
        [len(shard.chunks) for shard in listed],
    )
    return changes, list(numbers), Chunks([numbers[name] for name in names], *columns)


def changed_shards(index: Index, schema: Schema, source: str) -> dict[int, Shard]:
    changes, shards = index.changes, {}
    try:
        numbers, *columns = astuple(index.chunks)
        names = [index.objects[number] for number in numbers]
        chunks = [Chunk(*fields) for fields in zip(names, *columns, strict=True)]
        rows = zip(*astuple(changes), accumulate(changes.chunks), strict=True)
        for number, digest, extends, _, count, end in rows:
            entry = schema.entries[number]
            box, own = index.box(number, entry), chunks[end - count : end]
            shards[number] = Shard(entry.name, entry.dtype, entry.shape, box, digest, own, extends)
    except (IndexError, ValueError) as error:
        raise Damaged(f"{source} has columns that do not match") from error
    return shards
