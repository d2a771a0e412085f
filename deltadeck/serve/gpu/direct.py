"""Lookups in which the host fetches nothing, since a kernel can reach every row.

That holds for a table that is whole in the GPU's cache, or whole in the host's, which is pinned.
"""

import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.fingerprint.gpu import pinning
from deltadeck.serve.cache.sets import WHOLE
from deltadeck.serve.cache.view import TableView, View
from deltadeck.serve.gpu import kernels
from deltadeck.serve.gpu.cache import GpuCache
from deltadeck.serve.gpu.launcher import KEYS, Kernels, Launcher, pinned
from deltadeck.serve.tensors import torch_dtype, upload

_ANY_COUNT = 1 << 62
_ONE_OUTSIDE = 1 << kernels.OUTSIDE_SHIFT.value


@dataclass(eq=False, slots=True)
class DirectTable:
    """A table of one view, all of whose rows a kernel can reach."""

    table: TableView
    cache: GpuCache
    host: int
    """The address at which a kernel finds the host's copy. 0 if the GPU has the whole table."""
    kernels: Kernels
    dtype: torch.dtype
    call: tuple[int, torch.Tensor] | None = None
    """The call for this table alone, on the device, after the weight that it names."""

    def line(self, unit: int, start: int, count: int, out: int) -> tuple[int, ...]:
        return *self.cache.fields(unit), start, count, out, self.host, 0, 0, 0, 0


class _Reports(threading.local):
    """Pinned memory in which the programs of a thread's launch say what they missed."""

    tensor: torch.Tensor
    array: NDArray[np.int64] = np.empty(0, np.int64)

    def grow(self, size: int) -> None:
        self.tensor = pinned(2 * size, torch.int64)
        self.array = self.tensor.numpy()


class DirectReader:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._reports = launcher, _Reports()
        self._pinned: dict[int, int | None] = {}
        """Where kernels find each host cache, by its `id`. None if it cannot be pinned."""

    def tables_of(self, view: View) -> dict[str, DirectTable]:
        """A table is left out while some of its rows lie beside the caches, during a refresh."""
        tables = {}
        for name, table in view.of.items():
            cache, rows = view.gpu[name], table.cache.whole
            host = 0 if cache.sets == WHOLE else None if rows is None else self._pin(rows, name)
            if host is not None and table.patch is None:
                compiled = self._launcher.kernels_for([table.width])
                dtype = torch_dtype(table.table.dtype)
                tables[name] = DirectTable(table, cache, host, compiled, dtype)
        return tables

    def read_one(self, table: DirectTable, ids: torch.Tensor, out: torch.Tensor) -> bool:
        """As `read`, with no upload."""
        return bool(self.read([table], table.kernels, None, ids, [ids.numel()], out))

    def read(
        self,
        tables: Sequence[DirectTable],
        compiled: Kernels,
        call: torch.Tensor | None,
        ids: torch.Tensor,
        counts: Sequence[int],
        out: torch.Tensor,
    ) -> list[int]:
        """Fill `out` and wait. Returns the lines with ids out of range, whose rows are unset."""
        launcher, reports, most = self._launcher, self._reports, max(counts)
        grid = programs, lines, _ = -(-most // KEYS), len(tables), 1
        if len(reports.array) < programs * lines:
            reports.grow(programs * lines)
        with launcher as stream:
            call = self._own_call(tables[0]) if call is None else call
            turn, handle, tile = launcher.turn, stream.cuda_stream, compiled.tile
            compiled.read[grid](call, ids, out, reports.tensor, most, *tile, stream=handle)
            if any(table.cache.sets > 0 for table in tables):
                compiled.admit[grid](call, ids, out, most, turn, *tile, stream=handle)
        by_line = reports.array[: programs * lines].reshape(lines, programs)
        launcher.wait(stream, turn)

        incomplete = []
        for line, report in enumerate(np.add.reduce(by_line, 1).tolist()):
            (outside, missed), direct = divmod(report, _ONE_OUTSIDE), tables[line]
            direct.table.count("gpu", counts[line] - missed - outside)
            direct.table.count("host", missed)
            if outside:
                direct.table.count("default", outside)
                incomplete.append(line)
            if direct.cache.note_misses(missed):
                with launcher:
                    direct.cache.age()
        return incomplete

    def _own_call(self, table: DirectTable) -> torch.Tensor:
        if table.call is None or table.call[0] != table.cache.weight:
            line = torch.tensor(table.line(table.kernels.unit, 0, _ANY_COUNT, 0), device="cpu")
            table.call = table.cache.weight, upload(line, self._launcher.device)
        return table.call[1]

    def _pin(self, rows: NDArray[np.uint8], name: str) -> int | None:
        """The memory stays pinned until it is freed."""
        key, address, device = id(rows), rows.ctypes.data, self._launcher.device
        if key not in self._pinned:
            self._pinned[key] = pinning.pin(address, rows.size, device, f"the cache of {name}")
            weakref.finalize(
                rows, _unpin, self._pinned, key, address, device, os.getpid()
            ).atexit = False
        return self._pinned[key]


def _unpin(
    known: dict[int, int | None], key: int, address: int, device: torch.device, process: int
) -> None:
    if known.pop(key) and os.getpid() == process:  # A forked child cannot use CUDA.
        pinning.unpin(address, device)
