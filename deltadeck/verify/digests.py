"""Proving rows against the digests that the trainer stored: whole shards, or only what changed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import Damaged
from deltadeck.fingerprint import hash as h
from deltadeck.fingerprint.cpu import CpuEngine, Span
from deltadeck.fingerprint.tracker import Rows
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Shard
from deltadeck.store.io.sinks import Matrix

_engine = CpuEngine(1)  # The other cores are for lookups.


def fingerprints(rows: Matrix, column: int = 0) -> NDArray[np.uint64]:
    tracker = _engine.track(Box(0, len(rows), column, rows.shape[1]))
    _engine.scan([Rows(tracker, Span.of(rows))])
    prints: NDArray[np.uint64] = tracker.fingerprints
    return prints


def of(matrix: Matrix, box: Box, held: Box | None = None, engine: CpuEngine = _engine) -> int:
    """The digest of a box of a table. `matrix` holds the box `held`, or else the whole table."""
    row, column = (box.row - held.row, box.column - held.column) if held else (box.row, box.column)
    total = 0
    for number in range(box.ranges):  # The fingerprints of one range at a time are in memory.
        part = box.range(number)
        rows = matrix[row + part.row - box.row :][: part.rows, column : column + box.width]
        total += engine.digest(rows, part)
    return total & h.MASK


def agrees(matrix: Matrix, shards: Sequence[Shard]) -> bool:
    """Whether a whole table has the digests of these shards."""
    return all(of(matrix, shard.box) == shard.digest for shard in shards)


def mismatch(store: Store, table: str) -> Damaged:
    return Damaged(f"{table}, as read from {store.uri}, does not match the digest that was saved")


def change(box: Box, ids: NDArray[np.int64], old: Matrix, new: Matrix) -> int:
    """What replacing some whole rows, in order of their ids, adds to the digest of a box."""
    rows = slice(*ids.searchsorted((box.row, box.row + box.rows)))
    if rows.start == rows.stop:
        return 0
    part = rows, slice(box.column, box.column + box.width)
    z = (ids[rows] + 1).astype(np.uint64) * h.MIX_STEP
    z = (z ^ z >> 30) * h.MIX_FIRST
    z = (z ^ z >> 27) * h.MIX_SECOND
    difference = fingerprints(new[part], box.column) - fingerprints(old[part], box.column)
    return int((difference * (z ^ z >> 31 | 1)).sum())
