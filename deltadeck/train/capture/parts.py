"""Packs dirty rows into parts: each a slot of the lane, and then an object in the store."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from more_itertools import constrained_batches

from deltadeck.staging import protocol
from deltadeck.staging.arena import slot_size
from deltadeck.staging.protocol import ChunkNote, PartNote
from deltadeck.store.format import extents, keys
from deltadeck.store.format.geometry import Cut
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk
from deltadeck.train.capture.scanner import ShardState

PART_BYTES = 16 << 20
_NOTE_BYTES = 64
"""More than a chunk's note takes, its table's name aside."""


class Part(NamedTuple):
    size: int
    note: bytes
    contents: list[tuple[ShardState, Cut, Chunk]]

    @property
    def slot(self) -> int:
        return slot_size(self.size, len(self.note))


def plan_parts(
    shards: Iterable[ShardState], point: Point, rank: int, first: int, largest_slot: int
) -> Iterator[Part]:
    """The parts for all dirty rows, numbered from `first`. Lazy: a lane may take only a few."""
    cuts = (
        (shard, cut, extents.chunk_size(cut.count, shard.piece.box.width, cut.sparse))
        for shard in shards
        for cut in shard.tracker.cuts()
    )
    batches = constrained_batches(
        cuts,
        min(PART_BYTES + (64 << 10), largest_slot - 1024),
        get_len=lambda item: item[2] + _NOTE_BYTES + 4 * len(item[0].piece.name),
    )
    for number, batch in enumerate(batches, first):
        key, offset, notes, contents = keys.part(point, rank, number), 0, [], []
        for shard, cut, size in batch:
            name, dtype, _, box = shard.piece[:4]
            notes.append(ChunkNote(name, dtype, offset, cut.count, box.width, cut.sparse))
            contents.append((shard, cut, Chunk(key, offset, *cut)))
            offset += size
        yield Part(offset, protocol.encode(PartNote(key, notes)), contents)
