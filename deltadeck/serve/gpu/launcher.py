"""Compiles the serving kernels ahead of lookups, and launches them one after another."""

import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from deltadeck.fingerprint.gpu.compiler import first_launch
from deltadeck.serve.gpu import kernels

UNITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""The type in which rows are copied, by its bytes."""
KEYS = 32
"""How many ids one program takes."""
_NARROW, _WIDE = 16, 64
"""How many units of a row a program copies at once."""


class Kernels(NamedTuple):
    """The compiled kernels for one unit and tile. Calling them spares Triton's dispatch."""

    unit: int
    tile: tuple[int, int]
    probe: Any
    fill: Any
    read: Any
    admit: Any


class Launcher:
    """Launch within `with launcher as stream`, on its device.

    Callers may be on different streams, but the caches then see one launch after another.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.turn = 0
        """Numbers the `with` blocks, for the claims on slots."""
        self._lock = threading.Lock()
        self._busy: torch.cuda.Stream | None = None
        """The stream of the last launch, unless that is known to have finished."""
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._compiled: dict[tuple[int, int], Kernels] = {}

    def compile(self, widths: set[int]) -> None:
        """Have the kernels ready for any call on tables with rows of these many bytes."""
        units = {math.gcd(8, width) for width in widths}
        for unit, columns in {_variant(u, w) for u in units for w in widths} - {*self._compiled}:
            with first_launch(self.device):
                call = torch.zeros(kernels.FIELDS.value, dtype=torch.int64, device=self.device)
                out, tile = call.view(UNITS[unit]), (KEYS, columns)
                self._compiled[unit, columns] = Kernels(
                    unit,
                    tile,
                    kernels.probe[1, 1](call, call, out, call, call, *tile),
                    kernels.fill[1, 1](call, call, out, out, call, 1, *tile),
                    kernels.read[1, 1](call, call, out, call, 1, *tile),
                    kernels.admit[1, 1](call, call, out, 1, 1, *tile),
                )

    def kernels_for(self, widths: Iterable[int]) -> Kernels:
        widths = set(widths)
        return self._compiled[_variant(math.gcd(8, *widths), max(widths))]

    def wait(self, stream: torch.cuda.Stream, turn: int) -> None:
        """Block until the launches of that turn have finished."""
        stream.synchronize()
        with self._lock:
            if self.turn == turn:
                self._busy = None

    def __enter__(self) -> torch.cuda.Stream:
        # `torch.cuda.current_stream` takes as long as a launch.
        handle = torch._C._cuda_getCurrentRawStream(self.device.index)  # type: ignore[attr-defined,unused-ignore]
        stream = self._streams.get(handle)
        if stream is None:
            stream = self._streams[handle] = torch.cuda.current_stream()
        self._lock.acquire()
        try:
            if self._busy is not None and self._busy is not stream:
                stream.wait_stream(self._busy)
        except BaseException:
            self._lock.release()
            raise
        self._busy, self.turn = stream, self.turn % (kernels.TURNS - 1) + 1
        return stream

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _variant(unit: int, width: int) -> tuple[int, int]:
    return unit, _NARROW if width // unit <= _NARROW else _WIDE


def pinned(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)
