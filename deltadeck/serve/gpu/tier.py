"""The GPU tier: two launches and one wait for a lookup, however many tables it names.

`probe` copies the hits and lists the misses in pinned memory. The host fetches each missed row
once, and `fill` puts those in the reply and in the cache.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from deltadeck.mirror.version import Ids, Version
from deltadeck.serve.cache import lookups
from deltadeck.serve.cache.host import distinct
from deltadeck.serve.cache.sets import Caches
from deltadeck.serve.cache.tiers import Answered, Tiers
from deltadeck.serve.gpu import kernels as kernels
from deltadeck.serve.gpu.cache import GpuCache
from deltadeck.serve.tensors import Rows, as_rows, from_array, torch_dtype

_UNITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_KEYS = 32
_START, _COUNT, _OUT, _MISSED, _ADMIT = (
    field.value
    for field in (kernels.START, kernels.COUNT, kernels.OUT, kernels.MISSED, kernels.ADMIT)
)


def _aligned(size: int) -> int:
    return size + -size % 16


class _Fetch(NamedTuple):
    """One table's misses."""

    line: int
    name: str
    ids: Ids
    """Each once."""
    places: Ids
    """For each miss, its place in `ids`."""
    deferred: bool


class GpuTier:
    def __init__(self, tiers: Tiers, device: torch.device, budget: int) -> None:
        self._tiers, self._device, self._cuda = tiers, device, device.type == "cuda"
        self._caches = Caches(budget, partial(GpuCache, device), self._exclusive)
        self._missed_ids = self._on_host(0, torch.int64)
        self._stream: torch.cuda.Stream | None = None
        self._turn = 0
        tiers.tiers.append(self)

    def prepare(self, version: Version) -> None:
        self._caches.prepare(version)
        if self._cuda:
            torch.cuda.current_stream(self._device).synchronize()

    def switch(self, version: Version) -> None:
        with self._in_order():
            self._caches.switch(version)

    def close(self) -> None:
        with self._exclusive():
            self._caches.of = {}

    def lookup(self, wanted: Mapping[str, torch.Tensor]) -> dict[str, Rows]:
        """The ids are int64 on the device."""
        tiers = self._tiers
        with tiers.lock, self._in_order():
            step = tiers.current().checkpoint.step
            cached = {n: ids for n, ids in wanted.items() if n in self._caches.of and ids.numel()}
            found = self._find(cached, may_defer=True) if cached else {}
            for name in wanted.keys() - cached.keys():
                rows, marks = tiers.find(name, lookups.as_ids(wanted[name].cpu(), name))
                found[name] = self._up(rows), None if marks is None else self._up(marks)
        return {name: as_rows(*found[name], step) for name in wanted}

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Holds the lock, with no kernel still using a cache."""
        with self._tiers.lock:
            if self._stream:
                self._stream.synchronize()
            yield

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        """Callers may be on different streams, but the caches see one call after another."""
        if not self._cuda:
            yield
            return
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._stream and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            yield

    def _on_host(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=self._cuda)

    def _up(self, array: np.ndarray) -> torch.Tensor:
        return from_array(array).to(self._device, copy=True)

    def _find(
        self, wanted: Mapping[str, torch.Tensor], may_defer: bool
    ) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
        caches = [self._caches.of[name] for name in wanted]
        unit = math.gcd(8, *(cache.width for cache in caches))
        lines, count, size = [], 0, 0
        for cache, ids in zip(caches, wanted.values(), strict=True):
            lines.append((*cache.fields(unit), count, ids.numel(), size // unit, 0, 0, 0, 0, 0))
            count, size = count + ids.numel(), size + _aligned(ids.numel() * cache.width)
        flat = [ids.reshape(-1) for ids in wanted.values()]
        ids = torch.cat(flat) if len(flat) > 1 else flat[0].contiguous()
        out = torch.empty(size // unit, dtype=_UNITS[unit], device=self._device)
        missed_places = torch.empty_like(ids)
        if len(self._missed_ids) < count:
            self._missed_ids = self._on_host(2 * count, torch.int64)
        widest = max(cache.width for cache in caches) // unit
        tile = _KEYS, widest, min(1 << (widest - 1).bit_length(), 128)
        grid = -(-max(map(len, flat)) // _KEYS), len(lines)

        on_device = self._up(np.array(lines, np.int64))
        kernels.probe[grid](on_device, ids, out, self._missed_ids, missed_places, *tile)
        call = on_device.cpu().numpy()  # The one wait.
        fetches = self._plan(list(wanted), call, may_defer)
        marks: dict[str, torch.Tensor] = {}
        if fetches:
            index, rows, defaulted = self._fetch(fetches, call, unit, may_defer)
            self._turn = self._turn % (1 << 30) + 1
            grid = -(-int(call[:, _MISSED].max()) // _KEYS), len(lines)
            kernels.fill[grid](self._up(call), index, rows, out, missed_places, self._turn, *tile)
            for fetch in fetches:
                start, missed, admitted = call[fetch.line, [_START, _MISSED, _ADMIT]].tolist()
                if admitted:
                    caches[fetch.line].age(admitted)
                if fetch.name in defaulted:
                    mask = marks[fetch.name] = torch.zeros_like(flat[fetch.line], dtype=torch.bool)
                    mask[missed_places[start : start + missed]] = self._up(defaulted[fetch.name])

        found = {}
        for (name, ids), cache, line in zip(wanted.items(), caches, lines, strict=True):
            part = out[line[_OUT] : line[_OUT] + line[_COUNT] * cache.width // unit]
            shape = *ids.shape, *cache.table.shape[1:]
            marked = marks[name].view(ids.shape) if name in marks else None
            found[name] = part.view(torch_dtype(cache.table.dtype)).view(shape), marked
        return found

    def _plan(self, names: list[str], call: Ids, may_defer: bool) -> list[_Fetch]:
        tiers, fetches = self._tiers, []
        counts = call[:, [_START, _COUNT, _MISSED]].tolist()
        for line, (name, (start, count, missed)) in enumerate(zip(names, counts, strict=True)):
            tiers.answered[name].gpu += (count - missed) * may_defer
            if missed:
                ids, places = distinct(self._missed_ids.numpy()[start : start + missed])
                table = self._caches.of[name].table
                tiers.check_outside(table, ids[(ids < 0) | (ids >= len(table.matrix))])
                insert = partial(self._insert, name, ids)
                deferred = may_defer and tiers.defer(1 - missed / count, insert)
                fetches.append(_Fetch(line, name, ids, places, deferred))
        return fetches

    def _fetch(
        self, fetches: list[_Fetch], call: Ids, unit: int, counted: bool
    ) -> tuple[torch.Tensor, torch.Tensor, dict[str, np.ndarray]]:
        """Send the missed rows to the device, and complete the call for `fill`."""
        tiers, caches = self._tiers, self._caches.of
        sizes = [_aligned(len(f.ids) * caches[f.name].width) for f in fetches]
        rows = self._on_host(sum(sizes), torch.uint8)
        index = self._on_host(sum(len(f.ids) + len(f.places) for f in fetches), torch.int64)
        np.concatenate([part for f in fetches for part in (f.ids, f.places)], out=index.numpy())
        defaulted, at, offset = {}, 0, 0
        for (line, name, ids, places, deferred), size in zip(fetches, sizes, strict=True):
            cache, answered = caches[name], tiers.answered[name] if counted else Answered()
            part = rows.numpy()[offset:][: len(ids) * cache.width].reshape(-1, cache.width)
            if deferred:
                part[:], defaulted[name] = tiers.defaults.row(cache.table), np.ones(1, np.bool_)
                answered.default += len(places)
            elif (marks := tiers.fetch(name, ids, part, answered, lazy=False)) is not None:
                defaulted[name] = marks[places]
            admit = len(ids) if cache.sets > 0 and not deferred else 0
            call[line, _ADMIT:] = admit, at, at + len(ids), offset // unit
            at, offset = at + len(ids) + len(places), offset + size
        index, rows = (part.to(self._device, non_blocking=True) for part in (index, rows))
        return index, rows.view(_UNITS[unit]), defaulted

    def _insert(self, name: str, ids: Ids) -> None:
        with self._in_order():
            self._find({name: self._up(ids)}, may_defer=False)
