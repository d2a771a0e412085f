"""The shared memory: a header page, then equal lanes, each a header page and a ring of slots.

All slot state lives here. The trainer moves a lane's `head` and the sidecar its `tail`, so either
can restart and carry on. Both count bytes since the lane was made, and never wrap.

The trainer may end a lap of the ring anywhere, and so use as little of it as it likes. That is how
an arena grows and shrinks without the sidecar's help.
"""

import mmap
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from deltadeck.errors import StagingError
from deltadeck.units import format_size

PAGE = max(mmap.PAGESIZE, 4096)
MIN_LANE_BYTES = 15 << 20
"""A lane must hold a few blocks. With the headers, that makes 16 MiB of arena for each."""

_SLOT_HEADER = struct.Struct("<QQQ")
"""A slot's size, its payload's and its note's. It lies just before the payload, in the padding of
the slot before, so that every payload starts a page, as `O_DIRECT` demands."""


class Word(IntEnum):
    """The words of a lane's header. A step is stored plus one, so that 0 means none."""

    GENERATION = 0
    HEAD = 1
    TAIL = 2
    LAP_END = 3
    """The position at which the trainer last went back to the ring's start."""
    STEP = 4
    DURABLE_STEP = 5
    """The step that the trainer last stored or restored."""
    EVALUATING = 6
    SUPERSEDED = 7
    METADATA_BYTES = 8
    """What all of this trainer's commits took in the store."""
    LAST_METADATA_BYTES = 9


def lane_size(arena_size: int, lanes: int) -> int:
    size = (arena_size - PAGE) // lanes // PAGE * PAGE
    if size < MIN_LANE_BYTES:
        raise StagingError(
            f"too little shared memory: an arena of {format_size(arena_size)} for {lanes}"
            f" trainer(s), which need 16 MiB each; make it at least {16 * lanes}Mi"
        )
    return size


def whole_pages(size: int) -> int:
    return size + -size % PAGE


def slot_size(payload: int, note: int) -> int:
    return whole_pages(payload + note + _SLOT_HEADER.size)


class Slot(NamedTuple):
    offset: int
    """Of the payload, in the ring."""
    payload: memoryview
    note: bytes
    end: int
    """The position after the slot."""


class Ring:
    """One lane's memory, as either end sees it."""

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self.words = memory[:PAGE].cast("Q")
        self.data = memory[PAGE:]
        self._span = len(self.data)
        self.capacity = self._span
        """How much of the ring the trainer writes to. It may lower this only on an empty ring."""

    @property
    def pending(self) -> int:
        """Bytes handed over that are not yet durable."""
        return self.used(self.words[Word.HEAD])

    def step(self, word: Word) -> int | None:
        stored = self.words[word]
        return stored - 1 if stored else None

    def set_step(self, word: Word, step: int) -> None:
        self.words[word] = step + 1

    def used(self, position: int) -> int:
        """The bytes of the slots from the tail up to `position`."""
        lap_end, tail = self.words[Word.LAP_END], self.words[Word.TAIL]
        skipped = -lap_end % self._span if tail <= lap_end < position else 0
        return max(position - tail - skipped, 0)

    def fitting(self, position: int, sizes: Iterable[int]) -> int:
        """How many slots of these sizes can be written, in order, from `position`."""
        tail = self.words[Word.TAIL]
        if tail == position:
            position = tail = self._next_lap(position)
        limit, count = self._slot_at(tail) + self._span, 0
        for size in sizes:
            position = self._start(position, size) + size
            if position > limit or size > self.capacity:
                break
            count += 1
        return count

    def write(self, position: int, payload: int, note: bytes) -> Slot:
        """Lay out a slot that is known to fit. The payload is left for the caller to fill."""
        size, words = slot_size(payload, len(note)), self.words
        empty = words[Word.TAIL] == position  # Starting afresh leaves the whole ring in one piece.
        start = self._next_lap(position) if empty else self._start(position, size)
        if start != position:
            words[Word.LAP_END] = position
        elif words[Word.LAP_END] >= position:  # It belongs to slots that were discarded.
            words[Word.LAP_END] = 0
        offset = start % self._span
        _SLOT_HEADER.pack_into(self._memory, _header_at(offset), size, payload, len(note))
        self.data[offset + payload : offset + payload + len(note)] = note
        return Slot(offset, self.data[offset : offset + payload], note, start + size)

    def read(self, position: int) -> Slot:
        start = self._slot_at(position)
        offset = start % self._span
        size, payload, note = _SLOT_HEADER.unpack_from(self._memory, _header_at(offset))
        if size != slot_size(payload, note) or offset + size > self._span:
            raise StagingError("the shared memory has been overwritten")
        middle = offset + payload
        text = bytes(self.data[middle : middle + note])
        return Slot(offset, self.data[offset:middle], text, start + size)

    def _slot_at(self, position: int) -> int:
        """Where the slot that was written at `position` starts."""
        return self._next_lap(position) if position == self.words[Word.LAP_END] else position

    def _start(self, position: int, size: int) -> int:
        fits = position % self._span + size <= self.capacity
        return position if fits else self._next_lap(position)

    def _next_lap(self, position: int) -> int:
        return position + -position % self._span


def _header_at(offset: int) -> int:
    return PAGE + offset - _SLOT_HEADER.size
