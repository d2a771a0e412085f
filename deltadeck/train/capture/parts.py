"""Packs dirty rows into parts: each a slot of the lane, and then an object in the store."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from deltadeck.staging import protocol
from deltadeck.staging.arena import PAGE, slot_size
from deltadeck.staging.protocol import ChunkNote, PartNote
from deltadeck.store.format import extents
from deltadeck.store.format.geometry import Box, Cut, cut_chunks
from deltadeck.train.capture.scanner import ShardState

PART_BYTES = 16 << 20
_NOTE_BYTES = 80
"""More than a chunk's note takes, its table's name aside."""


class PlannedPart(NamedTuple):
    key: str
    size: int
    note: bytes
    contents: list[tuple[ShardState, Cut, int, int]]
    """Each chunk's shard and rows, with its offset in the part and its size."""

    @property
    def slot(self) -> int:
        return slot_size(self.size, len(self.note))


def part_limit(largest_slot: int) -> int:
    """The most bytes of payload and note that one part may have."""
    return min(PART_BYTES + (64 << 10), largest_slot - 4 * PAGE)


def plan_parts(
    shards: Iterable[ShardState], keys: Iterator[str], largest_slot: int
) -> Iterator[PlannedPart]:
    """The parts for all dirty rows, named from `keys`. It is lazy: a lane may take only a few."""
    limit, used, offset = part_limit(largest_slot), 0, 0
    notes: list[ChunkNote] = []
    contents: list[tuple[ShardState, Cut, int, int]] = []

    def finish() -> PlannedPart:
        key = next(keys)
        return PlannedPart(key, offset, protocol.encode(PartNote(key, notes)), contents)

    for shard in shards:
        name, dtype, _, box, _, _ = shard.piece
        counts = shard.tracker.counts
        chunks = (
            _small_chunks(box, counts.item()) if len(counts) == 1 else _chunks(box, counts.tolist())
        )
        for cut, size in chunks:
            _, _, count, sparse = cut
            cost = size + _NOTE_BYTES + 4 * len(name)
            if contents and used + cost > limit:
                yield finish()
                used, offset, notes, contents = 0, 0, [], []
            notes.append(ChunkNote(name, dtype, offset, count, box.width, sparse))
            contents.append((shard, cut, offset, size))
            used, offset = used + cost, offset + size
    if contents:
        yield finish()


def _chunks(box: Box, counts: list[int]) -> Iterator[tuple[Cut, int]]:
    """The chunks for so many dirty rows in each block, with their sizes."""
    for cut in cut_chunks(box, enumerate(counts)):
        yield cut, extents.chunk_size(cut.count, box.width, cut.sparse)


@lru_cache(maxsize=1 << 14)
def _small_chunks(box: Box, count: int) -> tuple[tuple[Cut, int], ...]:
    """As `_chunks`, for a shard of one block. A model may have thousands, mostly as last time."""
    return tuple(_chunks(box, [count]))
