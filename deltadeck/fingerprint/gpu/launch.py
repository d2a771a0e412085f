"""Launches a kernel over a table of descriptors, with one upload."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.fingerprint.gpu import kernels
from deltadeck.fingerprint.gpu.descriptors import LAYOUTS

Integers = NDArray[np.int64]
_SPAN_BYTES = 128 << 10
"""About how much one program hashes: enough to repay finding its job, and little for the last."""


class Launch:
    """Jobs, each with a descriptor and a number of programs, and totals that start at zero."""

    def __init__(
        self, device: torch.device, descriptors: Integers, programs: Integers, totals: int
    ) -> None:
        ends, jobs, leap = programs.cumsum(), len(programs), 1
        while leap * kernels.SEARCH_WAYS.value < jobs:
            leap *= kernels.SEARCH_WAYS.value
        self._programs, self._totals = int(ends[-1]), jobs + descriptors.size
        # torch's allocator keeps pinned memory from being reused until the upload has read it.
        host = _pinned(self._totals + totals)
        parts = ends - programs, descriptors.reshape(-1), np.zeros(totals, np.int64)
        np.concatenate(parts, out=host.numpy())
        self._table = host.to(device, non_blocking=True)
        self._arguments = self._table, jobs, leap, jobs, self._totals

    def run(self, kernel: Any, **constants: int) -> None:
        """Launch on the current device and stream."""
        if self._programs:
            kernel[(self._programs,)](*self._arguments, **constants)

    def fetch_totals(self) -> Integers:
        """Start a download of the totals. The array holds them once the stream has finished."""
        totals = self._table[self._totals :]
        return _pinned(len(totals)).copy_(totals, non_blocking=True).numpy()


@lru_cache(maxsize=4096)
def choose_layout(width: int, group: int, misalignment: int, threads: int) -> tuple[int, int]:
    """The number of a shard's layout, and how many of its units one program takes.

    `misalignment` holds the low four bits of the shard's address and stride, or-ed together.
    """
    number, layout = next(
        (number, layout)
        for number, layout in enumerate(LAYOUTS)
        if layout.grouped == (group > 1)
        and width in layout.widths
        and not (width | misalignment) % layout.load_bytes
    )
    tile = threads // layout.lanes
    return number, tile * max(_SPAN_BYTES // (tile * group * max(width, 1)), 1)


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)
