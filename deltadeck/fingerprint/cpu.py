"""The engine for tensors in host memory."""

import os
import struct
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from deltadeck.fingerprint import kernels, parallel
from deltadeck.fingerprint.hash import MASK
from deltadeck.fingerprint.tracker import Copy, RowFingerprints, Rows
from deltadeck.store.format.geometry import Box

_THREAD_BYTES = 1 << 20
"""Less work than this does not repay waking a thread."""
_ROWS, _WIDTH, _DIGEST, _CHANGED = (
    offset // 8 for offset in (kernels.ROWS, kernels.WIDTH, kernels.DIGEST, kernels.CHANGED)
)
_SHARD, _GATHER = (
    struct.Struct(f"{size // 8}q") for size in (kernels.SHARD_BYTES, kernels.GATHER_BYTES)
)


class Span(msgspec.Struct, gc=False):
    """Rows in host memory: where they start, how far apart they are, and what keeps them there."""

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

    def track(self, box: Box) -> RowFingerprints:
        rows = box.rows if box.width else 0
        fingerprints, dirty = np.zeros(rows, np.uint64), np.zeros(rows, np.bool_)
        counts = np.zeros(box.blocks, np.int64)
        fixed = *box, box.block_rows, _address(fingerprints), _address(dirty), _address(counts)
        return RowFingerprints(box, fingerprints, dirty, counts, fixed=fixed)

    def scan(self, shards: Sequence[Rows]) -> None:
        if not shards:
            return
        table = _describe(shards)
        blocks = np.array([len(shard.tracker.counts) for shard in shards], np.int64)
        numbers = np.arange(len(shards)).repeat(blocks)
        jobs = np.stack([numbers, np.arange(len(numbers)) - (blocks.cumsum() - blocks)[numbers]], 1)
        self._run(kernels.scan, int(table[:, _ROWS] @ table[:, _WIDTH]), table, jobs)
        _add_digests(shards, table)
        for shard, changed in zip(shards, table[:, _CHANGED].tolist(), strict=True):
            shard.tracker.changed = changed

    def gather(self, copies: Sequence[Copy], arena: NDArray[np.uint8], rehash: bool) -> None:
        shards = list({copy.rows.tracker: copy.rows for copy in copies}.values())
        numbers = {shard.tracker: number for number, shard in enumerate(shards)}
        base, size, jobs = _address(arena), 0, []
        for copy in copies:
            tracker, (start, stop, count, sparse) = copy.rows.tracker, copy.cut
            ids = base + copy.ids_out if sparse else 0
            jobs.append(_GATHER.pack(numbers[tracker], start, stop, base + copy.rows_out, ids))
            size += count * tracker.box.width
        table = _describe(shards)
        self._run(kernels.gather, size, table, _as_table(jobs), rehash)
        if rehash:
            _add_digests(shards, table)

    def digest(self, matrix: NDArray[np.uint8], box: Box) -> int:
        """The digest of some rows, for callers that track nothing."""
        tracker = self.track(box)
        self.scan([Rows(tracker, Span.of(matrix))])
        return tracker.digest

    def _run(
        self,
        kernel: object,
        size: int,
        table: NDArray[np.int64],
        jobs: NDArray[np.int64],
        rehash: bool = False,
    ) -> None:
        call = np.array([0, len(jobs), _address(table), _address(jobs), rehash], np.int64)
        # All or one: OpenMP ends and starts threads whenever a team's size changes.
        parallel.run(kernel, _address(call), self._threads if size > _THREAD_BYTES else 1)


def _address(array: NDArray[np.generic]) -> int:
    return int(array.__array_interface__["data"][0])


def _describe(shards: Sequence[Rows]) -> NDArray[np.int64]:
    records = []
    for shard in shards:
        span, only = shard.matrix, 0 if shard.only is None else _address(shard.only)
        records.append(_SHARD.pack(span.address, span.stride, *shard.tracker.fixed, only, 0, 0))
    return _as_table(records)


def _as_table(records: list[bytes]) -> NDArray[np.int64]:
    """Several times faster than `np.array` of tuples, which tells with a thousand tensors."""
    return np.frombuffer(bytearray().join(records), np.int64).reshape(len(records), -1)


def _add_digests(shards: Sequence[Rows], table: NDArray[np.int64]) -> None:
    for shard, change in zip(shards, table[:, _DIGEST].tolist(), strict=True):
        shard.tracker.digest = (shard.tracker.digest + change) & MASK
