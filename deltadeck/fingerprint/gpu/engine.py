"""Finds and takes the dirty rows on one GPU, in a fixed number of launches and with two waits.

Scan and gather run on the training stream, and the host waits for each. The gathered copy then
crosses to the host on a side stream, while training goes on.
"""

import struct
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.fingerprint.gpu import descriptors as d
from deltadeck.fingerprint.gpu import kernels
from deltadeck.fingerprint.gpu.launch import Integers, Launch, choose_layout
from deltadeck.fingerprint.gpu.memory import Reserve, allocate, is_uvm
from deltadeck.fingerprint.gpu.rounds import Round, Transfer, plan_rounds
from deltadeck.fingerprint.gpu.streams import StreamBarrier
from deltadeck.fingerprint.hash import MASK
from deltadeck.fingerprint.tracker import Copy, RowFingerprints, Rows
from deltadeck.store.format.geometry import BLOCK_BYTES, Box

_BUFFER_SHARE = 128
"""The gather buffer takes at most one part in this many of the GPU's memory."""
_LEAST_BUFFER = 2 * BLOCK_BYTES
"""The buffer must hold any one chunk."""
_ALL_DIRTY = 0x0101010101010101
_NO_SAMPLE = 1 << 62, 1
_DESCRIPTOR = struct.Struct(f"{d.FIELDS.value}q")


@dataclass(eq=False)
class GpuFingerprints(RowFingerprints):
    """Its arrays are tensors of bytes: eight for each unit's fingerprint, and one for its flag."""

    recount: bool = False
    """Whether the next scan must count the digest and the dirty rows from nothing."""


class GpuEngine:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.waited_seconds = 0.0
        """The time so far spent waiting for kernels that training had queued."""
        self._reserve, self._buffer = Reserve(device), allocate(_LEAST_BUFFER, device)
        self._fills: dict[int, tuple[torch.Tensor, int]] = {}
        """Arrays by address, and the word that each is filled with before the next kernel."""
        with torch.cuda.device(device):
            self._side, self._barrier = torch.cuda.Stream(), StreamBarrier()

    def reserve(self, shards: Iterable[tuple[Box, int, torch.Tensor]]) -> None:
        """Allocate now what these shards, each given with its group and tensor, will need."""
        state_bytes = 0
        for box, group, tensor in shards:
            self._reserve.add(_tracker_bytes(_units(box, group)), is_uvm(tensor))
            state_bytes += box.size
        self._grow_buffer(state_bytes)

    def track(self, box: Box, group: int = 1, matrix: Any = None) -> GpuFingerprints:
        tracker = GpuFingerprints(box, None, None, np.zeros(box.blocks, np.int64), group=group)
        units, uvm = (
            _units(box, group),
            matrix is not None and is_uvm(matrix.owner),
        )
        memory = self._reserve.take(_tracker_bytes(units), uvm, tracker)
        arrays = tracker.fingerprints, tracker.dirty = memory[: 8 * units], memory[8 * units :]
        tracker.fixed = *box, group, box.block_rows, *(array.data_ptr() for array in arrays)
        for array in arrays:
            self._fill_later(array, 0)
        return tracker

    def resize(self, tracker: RowFingerprints, box: Box, matrix: Any = None) -> GpuFingerprints:
        """The new tracker's digest and counts are right only after its first scan."""
        new = self.track(box, tracker.group, matrix)
        new.recount = True
        self._fill_later(new.dirty, _ALL_DIRTY)
        kept = min(min(box.rows, tracker.box.rows) // tracker.group, _units(box, tracker.group))
        with torch.cuda.device(self.device):
            self._fill()
            new.fingerprints[: 8 * kept] = tracker.fingerprints[: 8 * kept]
            new.dirty[:kept] = tracker.dirty[:kept]
        return new

    def mark_all(self, tracker: RowFingerprints, dirty: bool) -> None:
        self._fill_later(tracker.dirty, _ALL_DIRTY * dirty)
        tracker.count_all(dirty)

    def follow_training(self) -> None:
        """Order what comes next on the current stream after what any stream has queued."""
        started = time.perf_counter()
        with torch.cuda.device(self.device):
            self._barrier.follow_all()
        self.waited_seconds += time.perf_counter() - started

    def scan(self, shards: Sequence[Rows]) -> None:
        if not shards:
            return
        records, starts = [], [0]
        for shard in shards:
            tracker: Any = shard.tracker
            only = 0 if shard.only is None else shard.only.data_ptr()
            own = only, *(shard.sample or _NO_SAMPLE), tracker.recount, 0
            records.append(_describe(shard, own, starts[-1]))
            starts.append(starts[-1] + kernels.BLOCKS.value + len(tracker.counts))
        table = _as_table(records)
        with torch.cuda.device(self.device):
            started, (begin, end) = time.perf_counter(), _timed_events()
            begin.record()
            self._fill()
            launch = Launch(self.device, table, _scan_programs(table), starts[-1])
            launch.run(kernels.scan, THREADS=kernels.THREADS)
            totals = launch.fetch_totals()
            end.record()
            end.synchronize()
            waited = time.perf_counter() - started - begin.elapsed_time(end) / 1000
        self.waited_seconds += max(waited, 0.0)
        sums = totals[np.add.outer(starts[:-1], range(kernels.BLOCKS.value))].tolist()
        for shard, (change, changed, strays), stop in zip(shards, sums, starts[1:], strict=True):
            tracker = shard.tracker
            if tracker.recount:
                tracker.digest, tracker.counts[:], tracker.recount = 0, 0, False
            elif not changed:
                tracker.changed = tracker.strays = 0
                continue
            tracker.digest = (tracker.digest + change) & MASK
            tracker.changed, tracker.strays = changed, strays
            tracker.counts += totals[stop - len(tracker.counts) : stop]

    def gather(self, copies: Sequence[Copy], arena: NDArray[np.uint8]) -> Callable[[], None] | None:
        """The buffer stays as it is until the next gather, so a failed download can be repeated."""
        if not copies:
            return None
        host, rounds = torch.from_numpy(arena), plan_rounds(copies, len(self._buffer))
        if len(rounds) > 1 and self._grow_buffer(len(rounds) * len(self._buffer)):
            rounds = plan_rounds(copies, len(self._buffer))
        changes = []
        with torch.cuda.device(self.device):
            self._fill()
            for round_ in rounds:
                changes.append(self._take(round_))
                if round_ is not rounds[-1]:  # The stream's order keeps the buffer until then.
                    self._copy_out(round_.transfers, host)
            torch.cuda.current_stream().synchronize()
        for round_, totals in zip(rounds, changes, strict=True):
            for (copy, _), change in zip(round_.chunks, totals.tolist(), strict=True):
                tracker = copy.rows.tracker
                tracker.digest = (tracker.digest + change) & MASK
        return partial(self._download, rounds[-1].transfers, host)

    def _take(self, round_: Round) -> Integers:
        """Launch the gather of one round. Returns what each chunk will add to its digest."""
        records, base = [], self._buffer.data_ptr()
        for copy, offset in round_.chunks:
            cut, rows_out = copy.cut, base + offset
            ids_out = rows_out + copy.ids_out - copy.rows_out if cut.sparse else 0
            own = cut.start, cut.stop, cut.count, rows_out, ids_out
            records.append(_describe(copy.rows, own, 0))
        table = _as_table(records)
        start, stop, count, ids, group, span = (
            table[:, field.value]
            for field in (d.START, d.STOP, d.COUNT, d.IDS_OUT, d.GROUP, d.SPAN)
        )
        if ids.any():
            programs = _ceiling(stop - start, group * kernels.FLAG_SPAN.value) * (ids != 0)
            launch = Launch(self.device, table, programs, int(programs.sum()))
            launch.run(kernels.compact, LIST=False)
            launch.run(kernels.compact, LIST=True)
        launch = Launch(self.device, table, _ceiling(count, group * span), len(table))
        launch.run(kernels.gather, THREADS=kernels.THREADS)
        return launch.fetch_totals()

    def _download(self, transfers: Sequence[Transfer], host: torch.Tensor) -> None:
        # The device comes first: leaving a stream would open a context on this thread's GPU 0.
        with torch.cuda.device(self.device), torch.cuda.stream(self._side):
            self._copy_out(transfers, host)
            self._side.synchronize()

    def _copy_out(self, transfers: Sequence[Transfer], host: torch.Tensor) -> None:
        with torch.inference_mode():
            for source, target, size in transfers:
                gathered = self._buffer[source : source + size]
                host[target : target + size].copy_(gathered, non_blocking=True)

    def _grow_buffer(self, wanted: int) -> bool:
        """Only state that was not there to reserve for makes the buffer grow in mid-run."""
        total = torch.cuda.get_device_properties(self.device).total_memory
        size = min(wanted + BLOCK_BYTES, total // _BUFFER_SHARE) // 16 * 16
        if size <= len(self._buffer):
            return False
        self._buffer = allocate(size, self.device)
        return True

    def _fill_later(self, array: torch.Tensor, word: int) -> None:
        if len(array):
            self._fills[array.data_ptr()] = array, word

    def _fill(self) -> None:
        if self._fills:
            fills, self._fills = self._fills, {}
            table = np.array([(at, len(array) // 8, word) for at, (array, word) in fills.items()])
            programs = _ceiling(table[:, kernels.WORDS.value], kernels.FLAG_SPAN.value)
            Launch(self.device, table, programs, 0).run(kernels.fill)


def _units(box: Box, group: int) -> int:
    return -(-box.rows // group) if box.width else 0


def _tracker_bytes(units: int) -> int:
    return 9 * units + -units % 8


def _describe(shard: Rows, own: tuple[int, ...], totals: int) -> bytes:
    tracker, address, stride = shard.tracker, shard.matrix.address, shard.matrix.stride
    layout = choose_layout(
        tracker.box.width, tracker.group, (address | stride) & 15, kernels.THREADS
    )
    return _DESCRIPTOR.pack(*tracker.fixed, address, stride, *own, *layout, totals)


def _as_table(records: list[bytes]) -> Integers:
    return np.frombuffer(b"".join(records), np.int64).reshape(len(records), -1)


def _scan_programs(table: Integers) -> Integers:
    rows, width, block_rows, group, span = (
        table[:, field.value] for field in (d.ROWS, d.WIDTH, d.BLOCK_ROWS, d.GROUP, d.SPAN)
    )
    blocks, rest = np.divmod(rows * (width > 0), block_rows)
    return blocks * _ceiling(block_rows, group * span) + _ceiling(rest, group * span)


def _ceiling(amounts: Integers, each: Integers | int) -> Integers:
    return -(-amounts // each)


def _timed_events() -> tuple[torch.cuda.Event, torch.cuda.Event]:
    return torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
