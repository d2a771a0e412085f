"""Lays chunks out in the gather buffer as they will lie in the arena."""

from collections.abc import Sequence
from typing import NamedTuple

from deltadeck.fingerprint.tracker import Copy
from deltadeck.store.format.extents import chunk_size


class Transfer(NamedTuple):
    """Neighbouring chunks, which one copy takes from the buffer to the arena."""

    source: int
    target: int
    size: int


class Round(NamedTuple):
    """Chunks that are in the buffer together, each with the offset of its rows there."""

    chunks: list[tuple[Copy, int]]
    transfers: list[Transfer]


def plan_rounds(copies: Sequence[Copy], capacity: int) -> list[Round]:
    """The buffer is filled from its end, so the last round, which overlaps training, is full."""
    rounds: list[Round] = []
    free = 0
    for copy in reversed(copies):
        size = chunk_size(copy.cut.count, copy.rows.tracker.box.width, copy.cut.sparse)
        if size > free:
            rounds.append(Round([], []))
            free = capacity
        free -= size
        chunks, transfers = rounds[-1]
        chunks.append((copy, free))
        # What lies in a gap is not ours to overwrite: a slot's header, or another device's chunk.
        if transfers and transfers[-1].target == copy.rows_out + size:
            size += transfers.pop().size
        transfers.append(Transfer(free, copy.rows_out, size))
    return rounds[::-1]
