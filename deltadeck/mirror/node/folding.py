"""Folds a copy's deltas into its whole blocks, in place, as a server's disk tier takes its rows.

That needs no room, and a fold that is cut short harms nothing, since the deltas still lie on top.
The blocks' checksums go stale. No reader of a copy needs them, as the digest proves every byte.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from more_itertools import constrained_batches, map_reduce
from msgspec.structs import replace
from numpy.typing import NDArray

from deltadeck.errors import Damaged, StoreError
from deltadeck.mirror import files
from deltadeck.mirror.node.contents import Held
from deltadeck.mirror.node.copy import NodeCopy
from deltadeck.store.format import keys, layers
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk
from deltadeck.store.io import pages, reader
from deltadeck.store.io.sinks import Index, Matrix, scatter
from deltadeck.store.io.windows import WINDOW_BYTES

_SHARE, _LAYERS = 4, 32
"""Deltas are folded once they are one part in this many of the copy, or this many layers."""
_OWN_VERSION = 10**11
"""Names a block that a fold has enlarged, so that it sorts after the store's for its checkpoint."""


def is_due(held: Sequence[Held]) -> bool:
    deltas = [(own.shard.box, chunk) for own in held for chunk in _older(own) if chunk.sparse]
    size = sum(chunk.size(box.width) for box, chunk in deltas)
    depth = len({keys.point_of(chunk.object) for _, chunk in deltas})
    return depth >= _LAYERS or size * _SHARE > sum(own.shard.box.size for own in held)


def fold(copy: NodeCopy, held: Sequence[Held], stop: Callable[[], bool]) -> list[Held] | None:
    """What the copy holds after a fold, less any shard found damaged. None if told to stop.

    The newest checkpoint's chunks stay apart, so that a restore can still have the one before.
    """
    stacks = [_Stack(copy, own) for own in held]
    ranges = ((stack, chunks) for stack in stacks for chunks in stack.ranges())
    # A range at a time, so that each block is read from the disk and written to it only once.
    for batch in constrained_batches(ranges, WINDOW_BYTES, None, _range_size, strict=False):
        if stop():
            return None
        mapped = _Mapped(copy)
        requests = [
            reader.Request(stack.box, [chunk], _Blocks(stack, chunk, mapped))
            for stack, chunks in batch
            for chunk in chunks
        ]
        try:
            reader.read(copy, requests, threads=1)
        except Damaged:
            stacks = [stack for stack in stacks if all(stack is not own for own, _ in batch)]
    return [stack.folded() for stack in stacks]


def _older(held: Held) -> list[Chunk]:
    return [chunk for chunk in held.shard.chunks if keys.point_of(chunk.object) < held.point]


def _range_size(item: tuple["_Stack", list[Chunk]]) -> int:
    return min(item[0].box.size, WINDOW_BYTES)


def _place(chunk: Chunk) -> tuple[str, int]:
    return chunk.object, chunk.offset


class _Stack:
    """One shard's chunks of before the newest checkpoint."""

    def __init__(self, copy: NodeCopy, held: Held) -> None:
        self._copy, self._held, self.box = copy, held, held.shard.box
        older = _older(held)
        self._newest = held.shard.chunks[len(older) :]
        older = layers.visible(self.box, older)
        self._deltas = [chunk for chunk in older if chunk.sparse]
        self.blocks = {c.start // self.box.block_rows: c for c in older if not c.sparse}
        self.written = {number: _place(chunk) for number, chunk in self.blocks.items()}
        """Where each block's rows were first put. It hides the deltas that lie before that."""
        self._point = keys.point_of(older[-1].object) if older else Point(0, 0)

    def ranges(self) -> Iterator[list[Chunk]]:
        block_rows = self.box.block_rows
        for delta in self._deltas:
            for number in layers.blocks(self.box, delta):
                self._enlarge(number, min(delta.stop, (number + 1) * block_rows, self.box.rows))
        return iter(map_reduce(self._deltas, lambda c: c.start // self.box.range_rows).values())

    def folded(self) -> Held:
        chunks = sorted(self.blocks.values(), key=_place) + self._newest
        return Held(replace(self._held.shard, chunks=chunks), self._held.point)

    def _enlarge(self, number: int, stop: int) -> None:
        """Give a block a file of its own, if the shard has grown past the end of its chunk."""
        if (old := self.blocks[number]).stop < stop:
            rows = min(self.box.block_rows, self.box.rows - old.start)
            new = Chunk(
                keys.merged(self._point, _OWN_VERSION), 0, old.start, old.start + rows, rows, False
            )
            data = memoryview(bytearray(new.size(self.box.width)))
            self._copy.read(old.object, old.offset, [data[: old.count * self.box.width]])
            self._copy.put(new.object, data)
            self.blocks[number] = new


class _Mapped:
    """The blocks that one batch writes to."""

    def __init__(self, copy: NodeCopy) -> None:
        self._copy = copy
        self._files: dict[str, NDArray[np.uint8]] = {}
        self._blocks: dict[Chunk, Matrix] = {}

    def matrix(self, block: Chunk, width: int) -> Matrix:
        if block not in self._blocks:
            if block.object not in self._files:
                with self._copy.open_for_writing(block.object) as file:
                    self._files[block.object] = files.map_file(file)
            data = self._files[block.object][block.offset :][: block.count * width]
            if len(data) < block.count * width:
                raise Damaged(f"{self._copy.uri}/{block.object} is cut short")
            if not pages.populate(data.ctypes.data, len(data), write=True):
                raise StoreError(f"cannot write to {self._copy.uri}/{block.object}")
            self._blocks[block] = data.reshape(block.count, width)
        return self._blocks[block]


class _Blocks:
    """The sink for one sparse chunk: the blocks that lie under it."""

    def __init__(self, stack: _Stack, chunk: Chunk, mapped: _Mapped) -> None:
        self._stack, self._chunk, self._mapped = stack, chunk, mapped
        self.box: Box = stack.box

    def place(self, rows: slice) -> None:
        return None

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        assert not isinstance(rows, slice)
        stack, box = self._stack, self.box
        spanned = layers.blocks(box, self._chunk)
        ends = rows.searchsorted(np.arange(spanned.start, spanned.stop + 1) * box.block_rows)
        for number, (low, high) in zip(spanned, pairwise(ends.tolist()), strict=True):
            if low < high and stack.written[number] < _place(self._chunk):
                block = stack.blocks[number]
                matrix = self._mapped.matrix(block, box.width)
                scatter(matrix, rows[low:high] - block.start, data[low:high])
