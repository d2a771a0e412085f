"""Carries out one task of a merge. It only adds objects; nothing reads them until the ledger."""

from collections.abc import Iterator, Sequence

import numpy as np
from more_itertools import repeatfunc
from numpy.typing import NDArray

from deltadeck.merge.tasks import Receipt, Unit
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys, layers
from deltadeck.store.format.geometry import RANGE_BLOCKS, Box, Cut, cut_chunks
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.store.io import reader
from deltadeck.store.io.packer import Packer
from deltadeck.store.io.sinks import ArraySink, Index, Matrix
from deltadeck.store.io.windows import windows

WORKER_BYTES = 200 << 20
"""What one task holds: a range, an output object, its copy in boto3, and reading scratch."""
_READERS = 2


class _Range(ArraySink):
    """A range being folded, which notes the rows whose newest content comes from a delta."""

    def __init__(self, matrix: Matrix, box: Box) -> None:
        super().__init__(matrix, box)
        self.touched = np.zeros(box.rows, np.bool_)

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        super().write(rows, columns, data)
        self.touched[rows] = not isinstance(rows, slice)


def run_task(
    store: Store, shards: Sequence[Shard], units: list[Unit], point: Point, version: int
) -> Receipt:
    def box_of(unit: Unit) -> Box:
        return shards[unit.shard].box.range(unit.range)

    output, outputs = Packer(store, repeatfunc(keys.merged, None, point, version)), []
    for window in windows(units, box_of):
        work = [(u, shards[u.shard], _Range(matrix, box_of(u))) for u, matrix in window]
        requests = [reader.Request(s.box, _inputs(unit, s), sink) for unit, s, sink in work]
        reader.read(store, requests, threads=_READERS)
        for unit, shard, sink in work:
            first = unit.range * shard.box.range_rows
            chunks = []
            for cut in _cuts(unit, shard.box, sink.touched):
                rows = slice(cut.start - first, cut.stop - first)
                chunks.append(output.add(cut, sink.matrix[rows], sink.touched[rows]))
            outputs.append(chunks)
    output.flush()
    return Receipt(outputs)


def _inputs(unit: Unit, shard: Shard) -> list[Chunk]:
    """The deltas to fold, and the whole blocks that lie over them or, for a new base, under."""
    box = shard.box
    first, stop = unit.range * box.range_rows, (unit.range + 1) * box.range_rows
    chunks = [
        chunk
        for chunk in shard.chunks
        if first <= chunk.start < stop
        and (unit.into_base or keys.point_of(chunk.object) >= unit.since)
    ]
    spanned = {block for chunk in chunks if chunk.sparse for block in layers.blocks(box, chunk)}
    return [chunk for chunk in chunks if chunk.start // box.block_rows in spanned]


def _cuts(unit: Unit, box: Box, touched: NDArray[np.bool_]) -> Iterator[Cut]:
    counts = []
    for number, start in enumerate(range(0, len(touched), box.block_rows)):
        flags = touched[start : start + box.block_rows]
        if count := int(np.count_nonzero(flags)):
            block = unit.range * RANGE_BLOCKS + number
            counts.append((block, len(flags) if unit.into_base else count))
    return cut_chunks(box, counts, dense=unit.into_base)
