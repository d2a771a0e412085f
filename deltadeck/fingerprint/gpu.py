"""The engine for tensors on a GPU.

Scan and gather run on the training stream, so they finish before any later write. Only the
gathered copy crosses to the host, on a side stream. Under Triton's interpreter the same code runs
on CPU tensors.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, groupby

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from deltadeck.fingerprint import gpu_kernel
from deltadeck.fingerprint.hash import MASK, PAIR_BYTES
from deltadeck.fingerprint.tracker import Copy, RowFingerprints, Rows
from deltadeck.store.format.geometry import BLOCK_BYTES, Box

_TILE_PAIRS = 1024
"""A program hashes 16 KiB of rows at a time."""
_GATHER_BYTES = 2 << 30
_UNITS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_Taken = tuple[Copy, torch.Tensor, torch.Tensor | None]


class GpuEngine:
    def __init__(self, device: torch.device, gather_bytes: int = _GATHER_BYTES) -> None:
        self._device, self._budget = device, gather_bytes
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.waited_seconds = 0.0

    def follow_training(self) -> None:
        torch.cuda.synchronize(self._device)

    def track(self, box: Box) -> RowFingerprints:
        rows = box.rows if box.width else 0
        # Made outside inference mode, or later steps could not write to them.
        with torch.inference_mode(False):
            fingerprints = torch.zeros(rows, dtype=torch.int64, device=self._device)
            dirty = torch.zeros(rows, dtype=torch.bool, device=self._device)
        return RowFingerprints(box, fingerprints, dirty, np.zeros(box.blocks, np.int64))

    def scan(self, shards: Sequence[Rows]) -> None:
        ids = [None if shard.only is None else shard.only.nonzero()[:, 0] for shard in shards]
        self._refresh(list(zip(shards, ids, strict=True)), mark=True)

    def gather(
        self, copies: Sequence[Copy], arena: NDArray[np.uint8], rehash: bool
    ) -> Callable[[], None]:
        host = torch.from_numpy(arena)
        ends = np.cumsum([_staged_size(copy) for copy in copies])
        done, taken_bytes = 0, 0
        while True:
            stop = max(int(ends.searchsorted(taken_bytes + self._budget, "right")), done + 1)
            try:
                size = int(ends[stop - 1]) - taken_bytes
                buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
            except torch.OutOfMemoryError:
                if stop == done + 1:
                    raise
                self._budget = max(size // 2, BLOCK_BYTES)
                continue
            taken = self._take(copies[done:stop], buffer, rehash)
            ready = torch.cuda.current_stream(self._device).record_event() if self._side else None
            download = partial(self._download, taken, host, ready)
            if stop == len(copies):
                return download
            download()  # The buffer is bounded, so it must be free before the next is filled.
            del buffer, taken, download
            done, taken_bytes = stop, taken_bytes + size

    def _take(self, copies: Sequence[Copy], buffer: torch.Tensor, rehash: bool) -> list[_Taken]:
        taken: list[_Taken] = []
        stale: list[tuple[Rows, torch.Tensor | None]] = []

        def carve(size: int) -> torch.Tensor:
            nonlocal buffer
            piece, buffer = buffer[:size], buffer[_aligned(size) :]
            return piece

        for tracker, group in groupby(copies, lambda copy: copy.rows.tracker):
            own, width = list(group), tracker.box.width
            shard = own[0].rows
            for copy in own:
                start, stop, count, sparse = copy.cut
                if not sparse:
                    out = carve(count * width)
                    out.view(count, width).copy_(shard.matrix[start:stop])
                    tracker.dirty[start:stop] = False
                    taken.append((copy, out, None))
                    if rehash:
                        stale.append((shard, torch.arange(start, stop, device=self._device)))
            if scattered := [copy for copy in own if copy.cut.sparse]:
                counts = [copy.cut.count for copy in scattered]
                start, total = scattered[0].cut.start, sum(counts)
                flags = tracker.dirty[start : scattered[-1].cut.stop]
                ids = carve(8 * total).view(torch.int64)
                torch.add(torch.nonzero_static(flags, size=total)[:, 0], start, out=ids)
                flags.zero_()
                source, out = _widest(shard.matrix), carve(total * width)
                torch.index_select(source, 0, ids, out=out.view(source.dtype).view(total, -1))
                pieces = out.split([count * width for count in counts])
                taken += zip(scattered, pieces, ids.split(counts), strict=True)
                if rehash:
                    stale.append((shard, ids))
        self._refresh(stale, mark=False)
        return taken

    def _download(
        self, taken: list[_Taken], host: torch.Tensor, ready: torch.cuda.Event | None
    ) -> None:
        with torch.cuda.stream(self._side), torch.inference_mode():
            if self._side and ready:
                self._side.wait_event(ready)
            for copy, rows, ids in taken:
                host[copy.rows_out :][: len(rows)].copy_(rows, non_blocking=True)
                if ids is not None:
                    local = (ids - copy.cut.start).to(torch.int32).view(torch.uint8)
                    host[copy.ids_out :][: len(local)].copy_(local, non_blocking=True)
            if self._side:
                self._side.synchronize()

    def _refresh(self, work: Sequence[tuple[Rows, torch.Tensor | None]], mark: bool) -> None:
        """Launch a scan for each shard, then fetch all their totals with one synchronisation."""
        if not work:
            return
        starts = [0, *accumulate(2 + mark * shard.tracker.box.blocks for shard, _ in work)]
        totals = torch.zeros(starts[-1], dtype=torch.int64, device=self._device)
        with self._current():
            for (shard, ids), start in zip(work, starts, strict=False):
                _launch(shard, ids, totals[start:], mark)
        found = totals.cpu().numpy()
        for (shard, _), start in zip(work, starts, strict=False):
            tracker = shard.tracker
            tracker.digest = (tracker.digest + int(found[start])) & MASK
            if mark:
                tracker.changed = int(found[start + 1])
                tracker.counts += found[start + 2 :][: tracker.box.blocks]

    def _current(self) -> AbstractContextManager[object]:
        """Triton launches on the current device, wherever its arguments are."""
        return torch.cuda.device(self._device) if self._side else nullcontext()


def _launch(shard: Rows, ids: torch.Tensor | None, totals: torch.Tensor, mark: bool) -> None:
    tracker, box = shard.tracker, shard.tracker.box
    count = box.rows if ids is None else len(ids)
    if not count * box.width:
        return
    data = _widest(shard.matrix)
    pairs = min(triton.next_power_of_2(triton.cdiv(box.width, PAIR_BYTES)), _TILE_PAIRS)
    rows = _TILE_PAIRS // pairs
    gpu_kernel.scan[(triton.cdiv(count, rows),)](
        data,
        tracker.fingerprints if ids is None else ids,
        tracker.fingerprints,
        tracker.dirty.view(torch.uint8),
        totals,
        count,
        data.stride(0),
        box.row,
        box.column,
        box.block_rows,
        WIDTH=box.width,
        UNIT=data.element_size(),
        ROWS=rows,
        PAIRS=pairs,
        BY_IDS=ids is not None,
        MARK=mark,
    )


def _widest(matrix: torch.Tensor) -> torch.Tensor:
    """The same bytes as the widest integers that their alignment allows."""
    bits = matrix.data_ptr() | int(matrix.storage_offset()) | matrix.stride(0) | matrix.shape[1] | 8
    return matrix.view(_UNITS[bits & -bits])


def _aligned(size: int) -> int:
    return size + -size % 16


def _staged_size(copy: Copy) -> int:
    count = copy.cut.count
    return _aligned(count * copy.rows.tracker.box.width) + copy.cut.sparse * _aligned(8 * count)
