"""Packs dirty rows into parts: each a slot of the lane, and then an object in the store."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from deltadeck.staging import protocol
from deltadeck.staging.arena import PAGE, slot_size
from deltadeck.staging.protocol import ChunkNote, PartNote
from deltadeck.store.format import extents
from deltadeck.store.format.geometry import Cut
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
        name, dtype, _, (_, _, _, width), _, _ = shard.piece
        for cut in shard.tracker.cuts():
            _, _, count, sparse = cut
            size = extents.chunk_size(count, width, sparse)
            cost = size + _NOTE_BYTES + 4 * len(name)
            if contents and used + cost > limit:
                yield finish()
                used, offset, notes, contents = 0, 0, [], []
            notes.append(ChunkNote(name, dtype, offset, count, width, sparse))
            contents.append((shard, cut, offset, size))
            used, offset = used + cost, offset + size
    if contents:
        yield finish()
