"""Which rows of one shard hold NaNs or infinities, followed from commit to commit."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.store.backends.interface import Store
from deltadeck.store.format.floats import Kind, nonfinite_rows
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import Index, Matrix

MOST_ROWS = 16_384
"""Of a shard with more bad rows only so many are remembered, which bounds the sidecar's memory."""

RowNumbers = NDArray[np.int64]


class BadRows(NamedTuple):
    """Rows that hold one kind of value. Each is sure to; unless `complete`, others may as well."""

    rows: RowNumbers
    complete: bool

    @classmethod
    def of(cls, rows: RowNumbers, complete: bool = True, most: int = MOST_ROWS) -> "BadRows":
        return cls(rows[:most].copy(), complete and len(rows) <= most)


NONE = BadRows(np.empty(0, np.int64), True)
UNKNOWN = NONE._replace(complete=False)


def overwrite(
    before: BadRows,
    shard: Shard,
    in_chunks: Mapping[tuple[str, int], BadRows],
    ids_of: Callable[[Chunk], RowNumbers],
) -> BadRows:
    """The bad rows once a commit's chunks are laid on a shard.

    `in_chunks` has the bad rows of those chunks, by object and offset, counted from each chunk's
    first. `ids_of` gives the rows of a sparse chunk.
    """
    rows, complete = before
    for chunk in shard.chunks:
        new = in_chunks.get((chunk.object, chunk.offset), NONE)
        spanned = (chunk.start <= rows) & (rows < chunk.stop)
        if len(new.rows) or spanned.any():
            ids = ids_of(chunk) if chunk.sparse else np.arange(chunk.start, chunk.stop)
            added = ids[new.rows[new.rows < len(ids)]]  # `ids` ends where the shard now does.
            kept = rows[~np.isin(rows, ids)]
            rows, complete = BadRows.of(np.union1d(kept, added), complete and new.complete)
    return BadRows(rows[rows < shard.box.rows], complete)


def search(store: Store, shard: Shard, kind: Kind) -> BadRows:
    """Read a whole shard from the store, a range at a time, until some bad rows are found."""
    box = shard.box
    for number in range(box.ranges):
        sink = _FlagSink(box.range(number), shard.dtype, kind)
        reader.read(store, reader.requests_for([shard], sink), threads=1)
        if sink.flags.any():
            rows = np.flatnonzero(sink.flags) + number * box.range_rows
            return BadRows.of(rows, complete=number == box.ranges - 1)
    return NONE


class _FlagSink:
    """Keeps of each row only whether it is bad."""

    def __init__(self, box: Box, dtype: str, kind: Kind) -> None:
        self.box, self._dtype, self._kind = box, dtype, kind
        self.flags = np.zeros(box.rows, np.bool_)

    def place(self, rows: slice) -> None:
        return None

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        found = nonfinite_rows(data.reshape(-1).data, self._dtype, self.box.width)
        self.flags[rows] = found.get(self._kind, False)
