"""What a copy holds, and how to get from that to a checkpoint's shards. All of it is pure.

Every answer is a guess. A restore proves it by the digest, so a wrong one costs only time.
"""

from collections.abc import Iterable, Sequence

import msgspec
from more_itertools import map_reduce
from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.store.format import keys, layers
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Shard

_HEADROOM = 1.4
"""Beside a shard there must be room for its deltas."""


class Held(msgspec.Struct, frozen=True, array_like=True):
    """A shard as it was at one checkpoint, with chunks that lie in the copy's own files."""

    shard: Shard
    point: Point

    def visible(self) -> "Held":
        """The same without its hidden chunks, which serve only to go back one checkpoint."""
        chunks = layers.visible(self.shard.box, self.shard.chunks)
        return Held(replace(self.shard, chunks=chunks), self.point)


class Contents:
    def __init__(self, held: Iterable[Held]) -> None:
        self._by_name = map_reduce(held, lambda own: own.shard.name)

    def match(self, shard: Shard) -> Held | None:
        """The held shard that is the best start for this one, which may have been resized since."""
        box = shard.box
        alike = (
            held
            for held in self._by_name.get(shard.name, ())
            if (held.shard.dtype, held.shard.box[2:]) == (shard.dtype, box[2:])
            and (shard.extends or held.shard.box.row == box.row)
        )
        return max(
            alike,
            key=lambda h: (-abs(h.shard.box.row - box.row), _same(h.shard, shard), h.point),
            default=None,
        )


def guess(held: Held | None, shard: Shard, point: Point) -> Shard:
    """A checkpoint's stored shard, with the held chunks in place of as many as may be."""
    if held is None:
        return shard
    own = held.shard.chunks
    if _same(held.shard, shard):
        chunks = own
    elif held.point < point:
        chunks = own + layers.chunks_since(shard, held.point)
    elif held.point > point:
        chunks = [chunk for chunk in own if keys.point_of(chunk.object) <= point]
    else:
        return shard
    if chunks == shard.chunks:
        return shard
    try:
        return layers.lay_on(None, replace(shard, chunks=chunks, copy_of=None), "the node's copy")
    except Damaged:
        return shard


def after_commit(held: Held | None, shard: Shard, point: Point) -> Held | None:
    """A shard once a commit is laid on it, or None if the commits before that are missing."""
    added: list[Chunk] = layers.chunks_since(shard, held.point) if held else []
    if held and held.point < point and held.point.seq + 1 == point.seq:
        chunks = held.visible().shard.chunks + added
    elif not shard.extends:
        chunks = shard.chunks
    else:
        return held if held and held.point >= point else None
    return Held(replace(shard, chunks=chunks, extends=False), point)


def fitting(shards: Sequence[Shard], capacity: int) -> list[Shard]:
    """The shards that a copy of this many bytes keeps."""
    kept, total = [], 0
    for shard in shards:
        if _HEADROOM * (total + shard.box.size) <= capacity:
            kept.append(shard)
            total += shard.box.size
    return kept


def _same(one: Shard, other: Shard) -> bool:
    return (one.box, one.digest) == (other.box, other.digest)
