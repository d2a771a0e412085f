"""The engine for tensors in host memory."""

import os
import struct
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from deltadeck.fingerprint import kernels, parallel
from deltadeck.fingerprint.hash import MASK
from deltadeck.fingerprint.tracker import GROUP_BYTES, Copy, RowFingerprints, Rows
from deltadeck.store.format.geometry import Box

_THREAD_BYTES = 1 << 20
"""Less work than this does not repay waking a thread."""
_ROWS, _WIDTH, _BLOCK_ROWS, _DIGEST = (
    offset // 8 for offset in (kernels.ROWS, kernels.WIDTH, kernels.BLOCK_ROWS, kernels.DIGEST)
)
_SHARD, _GATHER = (
    struct.Struct(f"{size // 8}q") for size in (kernels.SHARD_BYTES, kernels.GATHER_BYTES)
)


class Span(msgspec.Struct, gc=False):
    """Rows in memory: where they start, how far apart they are, and what keeps them there."""

    address: int
    stride: int
    owner: object

    @classmethod
    def of(cls, matrix: NDArray[np.uint8]) -> "Span":
        return cls(_address(matrix), matrix.strides[0], matrix)


class CpuEngine:
    """Runs the kernels on so many threads: by default one a core, up to what memory can feed."""

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads or min(len(os.sched_getaffinity(0)), 8)

    def track(self, box: Box, group: int = 1, matrix: object = None) -> RowFingerprints:
        rows, block_rows, blocks = box.rows if box.width else 0, box.block_rows, box.blocks
        units, block_units = -(-rows // group), block_rows // group
        words = units // block_units * _words(block_units) + _words(units % block_units)
        # One allocation holds all four arrays, which tells with a thousand tensors.
        flags_at = units + (-(-box.size // kernels.SPAN_BYTES) if group > 1 else 0)
        counts_at = flags_at + words
        memory = np.zeros(counts_at + blocks, np.uint64)
        fingerprints, spans, at = memory[:units], memory[units:flags_at], _address(memory)
        dirty, counts = memory[flags_at:counts_at], memory[counts_at:].view(np.int64)
        fixed: tuple[int, ...] = box.row, rows, box.column, box.width, block_rows, group
        fixed += at, at + 8 * units, at + 8 * flags_at, at + 8 * counts_at
        return RowFingerprints(
            box, fingerprints, dirty, counts, group=group, fixed=fixed, spans=spans
        )

    def resize(self, tracker: RowFingerprints, box: Box, matrix: object = None) -> RowFingerprints:
        new = self.track(box, tracker.group)
        kept = min(min(box.rows, tracker.box.rows) // tracker.group, len(new.fingerprints))
        new.fingerprints[:kept] = tracker.fingerprints[:kept]
        for ours, theirs in (new.dirty, tracker.dirty), (new.counts, tracker.counts):
            ours[: len(theirs)] = theirs[: len(ours)]
        if box.row == tracker.box.row:  # A share of the digest depends on its place in the table.
            whole_spans = kept * GROUP_BYTES // kernels.SPAN_BYTES
            new.spans[:whole_spans] = tracker.spans[:whole_spans]
        _mark_from(new, kept, True)
        new.digest = int(
            new.fingerprints.sum()
            if new.group > 1
            else kernels.digest_of(new.fingerprints, box.row)
        )
        return new

    def mark_all(self, tracker: RowFingerprints, dirty: bool) -> None:
        _mark_from(tracker, 0, dirty)

    def scan(self, shards: Sequence[Rows]) -> None:
        if not shards:
            return
        table = _describe(shards)
        blocks = -(-table[:, _ROWS] // table[:, _BLOCK_ROWS])
        numbers = np.arange(len(shards)).repeat(blocks)
        jobs = np.stack([numbers, np.arange(len(numbers)) - (blocks.cumsum() - blocks)[numbers]], 1)
        self._run(kernels.scan, int(table[:, _ROWS] @ table[:, _WIDTH]), table, jobs)
        for shard, change, changed, strays in zip(
            shards, *table[:, _DIGEST:].T.tolist(), strict=True
        ):
            tracker = shard.tracker
            tracker.digest = (tracker.digest + change) & MASK
            tracker.changed, tracker.strays = changed, strays

    def gather(self, copies: Sequence[Copy], arena: NDArray[np.uint8]) -> None:
        shards: list[Rows] = []
        base, size, jobs, tracker, pack = _address(arena), 0, [], None, _GATHER.pack
        for copy in copies:
            if copy.rows.tracker is not tracker:
                tracker = copy.rows.tracker
                shards.append(copy.rows)
            start, stop, count, sparse = copy.cut
            ids = base + copy.ids_out if sparse else 0
            jobs.append(pack(len(shards) - 1, start, stop, base + copy.rows_out, ids))
            size += count * tracker.box.width
        table = _describe(shards)
        self._run(kernels.gather, size, table, _as_table(jobs))
        for shard, change in zip(shards, table[:, _DIGEST].tolist(), strict=True):
            shard.tracker.digest = (shard.tracker.digest + change) & MASK

    def digest(self, matrix: NDArray[np.uint8], box: Box) -> int:
        """The digest of some rows, for callers that track nothing."""
        tracker = self.track(box)
        self.scan([Rows(tracker, Span.of(matrix))])
        return tracker.digest

    def _run(
        self, kernel: object, size: int, table: NDArray[np.int64], jobs: NDArray[np.int64]
    ) -> None:
        call = np.array([0, len(jobs), _address(table), _address(jobs)], np.int64)
        # All or one: OpenMP ends and starts threads whenever a team's size changes.
        parallel.run(kernel, _address(call), self._threads if size > _THREAD_BYTES else 1)


def _address(array: NDArray[np.generic]) -> int:
    return int(array.__array_interface__["data"][0])


def _words(flags: int) -> int:
    return -(-flags // 64)


def _mark_from(tracker: RowFingerprints, first_unit: int, dirty: bool) -> None:
    record = np.array(tracker.fixed, np.int64)
    kernels.mark_from(_address(record), first_unit, dirty)


def _describe(shards: Sequence[Rows]) -> NDArray[np.int64]:
    records, pack = [], _SHARD.pack
    for shard in shards:
        span, only = shard.matrix, 0 if shard.only is None else _address(shard.only)
        first, stride = shard.sample or (0, 0)
        given = span.address, span.stride, only, first, stride, shard.deferred, 0, 0, 0
        records.append(pack(*shard.tracker.fixed, *given))
    return _as_table(records)


def _as_table(records: list[bytes]) -> NDArray[np.int64]:
    """Several times faster than `np.array` of tuples, which tells with a thousand tensors."""
    return np.frombuffer(bytearray().join(records), np.int64).reshape(len(records), -1)
