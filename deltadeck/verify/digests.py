"""Proving rows against the digests that the trainer stored: whole shards, or only what changed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deltadeck.fingerprint import hash as h
from deltadeck.fingerprint.cpu import CpuEngine, Span
from deltadeck.fingerprint.tracker import Rows
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Shard
from deltadeck.store.io.sinks import Matrix

_engine = CpuEngine(1)  # The other cores are for lookups.


def fingerprints(rows: Matrix, column: int = 0) -> NDArray[np.uint64]:
    tracker = _engine.track(Box(0, len(rows), column, rows.shape[1]))
    _engine.scan([Rows(tracker, Span.of(rows))])
    prints: NDArray[np.uint64] = tracker.fingerprints
    return prints


def agrees(matrix: Matrix, shards: Sequence[Shard]) -> bool:
    """Whether a whole table has the digests of these shards."""

    def digest(box: Box) -> int:
        part = matrix[box.row : box.row + box.rows, box.column : box.column + box.width]
        return _engine.digest(part, box)

    return all(
        sum(digest(s.box.range(number)) for number in range(s.box.ranges)) & h.MASK == s.digest
        for s in shards
    )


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
