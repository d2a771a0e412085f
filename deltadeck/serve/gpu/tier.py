"""The GPU tier: two launches and one wait for a lookup, however many tables it names.

`probe` copies the hits and lists the misses in pinned memory. The host fetches each missed row
once, and `fill` puts those in the reply and in the cache. A lock covers only the launches.
"""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from deltadeck.fingerprint.gpu.compiler import first_launch
from deltadeck.mirror.version import Ids, Version
from deltadeck.serve.cache.host import distinct
from deltadeck.serve.cache.sets import Caches
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import TableView, View
from deltadeck.serve.gpu import cache
from deltadeck.serve.gpu import kernels as kernels
from deltadeck.serve.gpu.cache import GpuCache
from deltadeck.serve.tensors import from_array, torch_dtype, upload

Found = tuple[torch.Tensor, torch.Tensor | None]
"""Rows, and which of their ids got the default vector."""

_UNITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_KEYS = 32
_NARROW, _WIDE = 16, 64
"""How many units of a row a program copies at once."""
_START, _COUNT, _OUT, _MISSED, _ADMIT = (
    field.value
    for field in (kernels.START, kernels.COUNT, kernels.OUT, kernels.MISSED, kernels.ADMIT)
)


def _aligned(size: int) -> int:
    return size + -size % 16


def _columns(width: int, unit: int) -> int:
    return _NARROW if width // unit <= _NARROW else _WIDE


def _pinned(size: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)


class _Fetch(NamedTuple):
    """One table's misses."""

    line: int
    table: TableView
    ids: Ids
    """Each missed row once."""
    places: Ids
    """For each miss, its place in `ids`."""
    deferred: bool


class GpuTier:
    def __init__(self, tiers: Tiers, device: torch.device, budget: int) -> None:
        self._tiers, self._device, self.budget = tiers, device, budget
        self.caches = Caches(partial(GpuCache, device), cache.set_bytes)
        self._launching = threading.Lock()
        self._stream: torch.cuda.Stream | None = None
        self._turn = 0
        self._compiled: set[tuple[int, int]] = set()

    def compile(self, version: Version) -> None:
        widths = {table.matrix.shape[1] for table in version.tables.values() if table.has_rows}
        units = {math.gcd(8, width) for width in widths}
        for unit, columns in {(u, _columns(w, u)) for u in units for w in widths} - self._compiled:
            with first_launch(self._device):
                call = torch.zeros(kernels.FIELDS.value, dtype=torch.int64, device=self._device)
                out = call.view(_UNITS[unit])
                kernels.probe[1, 1](call, call, out, call, call, _KEYS, columns)
                kernels.fill[1, 1](call, call, out, out, call, 1, _KEYS, columns)
            self._compiled.add((unit, columns))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def lookup(
        self, view: View, wanted: Mapping[str, torch.Tensor], by_row: bool
    ) -> dict[str, Found]:
        """The ids are int64, on the host or on the device."""
        with torch.cuda.device(self._device):
            known = {name: ids for name, ids in wanted.items() if name in view.of and ids.numel()}
            if not by_row:
                known |= self._rows_of(view, {n: i for n, i in known.items() if view.of[n].keys})
            found = self._find(view, known, counted=True) if known else {}
            for name in wanted.keys() - known.keys():  # The answer does not depend on the ids.
                rows, marks = self._tiers.find(view, name, np.zeros(wanted[name].shape, np.int64))
                found[name] = self._up(rows), None if marks is None else self._up(marks)
        return found

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        """Callers may be on different streams, but the caches see one launch after another."""
        stream = torch.cuda.current_stream()
        with self._launching:
            if self._stream and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            yield

    def _up(self, array: np.ndarray) -> torch.Tensor:
        return upload(from_array(array), self._device)

    def _down(self, tensors: list[torch.Tensor]) -> list[Ids]:
        """Copy int64 tensors to the host, with one wait if any is on the device."""
        copies = [
            _pinned(t.numel(), t.dtype).view(t.shape).copy_(t, non_blocking=True)
            if t.is_cuda
            else t
            for t in tensors
        ]
        if any(tensor.is_cuda for tensor in tensors):
            torch.cuda.current_stream().record_event().synchronize()
        return [copy.numpy() for copy in copies]

    def _rows_of(self, view: View, raw: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The indexes are on the host, so raw ids that are on the device cost another wait."""
        found = {}
        for name, ids in zip(raw, self._down(list(raw.values())), strict=True):
            rows = view.of[name].rows_of(ids.ravel()).reshape(ids.shape)
            self._tiers.check_outside(view, view.of[name], ids[rows < 0])
            found[name] = torch.from_numpy(rows)
        return found

    def _find(
        self, view: View, wanted: Mapping[str, torch.Tensor], counted: bool
    ) -> dict[str, Found]:
        caches: list[GpuCache] = [view.gpu[name] for name in wanted]
        unit = math.gcd(8, *(each.width for each in caches))
        lines, count, size = [], 0, 0
        for each, ids in zip(caches, wanted.values(), strict=True):
            lines.append((*each.fields(unit), count, ids.numel(), size // unit, 0, 0, 0, 0, 0))
            count, size = count + ids.numel(), size + _aligned(ids.numel() * each.width)
        flat = [ids.reshape(-1) for ids in wanted.values()]
        if any(ids.is_cuda for ids in flat):
            flat = [upload(ids, self._device) for ids in flat]
        ids = upload(torch.cat(flat) if len(flat) > 1 else flat[0].contiguous(), self._device)
        out = torch.empty(size // unit, dtype=_UNITS[unit], device=self._device)
        missed_ids, missed_places = _pinned(count, torch.int64), torch.empty_like(ids)
        tile = _KEYS, _columns(max(each.width for each in caches), unit)
        grid = -(-max(map(len, flat)) // _KEYS), len(lines)

        on_device = self._up(np.array(lines, np.int64))
        with self._in_order():
            kernels.probe[grid](on_device, ids, out, missed_ids, missed_places, *tile)
        (call,) = self._down([on_device])  # The one wait.
        tables = [view.of[name].by_row if counted else view.of[name].uncounted for name in wanted]
        fetches = self._plan(view, tables, call, missed_ids.numpy(), counted)
        marks: dict[int, torch.Tensor] = {}
        if fetches:
            index, rows, defaulted = self._fetch(view, fetches, call, unit)
            grid = -(-int(call[:, _MISSED].max()) // _KEYS), len(lines)
            on_device = self._up(call.copy())
            with self._in_order():
                self._turn = self._turn % (1 << 30) + 1
                kernels.fill[grid](on_device, index, rows, out, missed_places, self._turn, *tile)
                for each, admitted in zip(caches, call[:, _ADMIT].tolist(), strict=True):
                    if admitted:
                        each.age(admitted)
            for line, values in defaulted.items():
                start, count, missed = call[line, [_START, _COUNT, _MISSED]].tolist()
                mask = torch.zeros(count, dtype=torch.bool, device=self._device)
                marks[line] = mask.scatter_(0, missed_places[start:][:missed], self._up(values))

        found = {}
        for number, (name, ids) in enumerate(wanted.items()):
            table = tables[number]
            part = out[lines[number][_OUT] :][: ids.numel() * table.width // unit]
            rows = part.view(torch_dtype(table.table.dtype)).view((*ids.shape, *table.row_shape))
            found[name] = rows, marks[number].view(ids.shape) if number in marks else None
        return found

    def _plan(
        self, view: View, tables: list[TableView], call: Ids, missed_ids: Ids, may_defer: bool
    ) -> list[_Fetch]:
        tiers, fetches = self._tiers, []
        counts = call[:, [_START, _COUNT, _MISSED]].tolist()
        for line, (table, (start, count, missed)) in enumerate(zip(tables, counts, strict=True)):
            table.count("gpu", count - missed)
            if missed:
                ids, places = distinct(missed_ids[start : start + missed])
                tiers.check_outside(view, table, ids[(ids < 0) | (ids >= len(table.table.matrix))])
                insert = partial(self._insert, table.table.name, ids)
                deferred = may_defer and tiers.defer(1 - missed / count, insert)
                fetches.append(_Fetch(line, table, ids, places, deferred))
        return fetches

    def _fetch(
        self, view: View, fetches: list[_Fetch], call: Ids, unit: int
    ) -> tuple[torch.Tensor, torch.Tensor, dict[int, np.ndarray]]:
        """Send the missed rows to the device, and complete the call for `fill`."""
        sizes = [_aligned(len(fetch.ids) * fetch.table.width) for fetch in fetches]
        rows = _pinned(sum(sizes), torch.uint8)
        index = _pinned(sum(len(f.ids) + len(f.places) for f in fetches), torch.int64)
        np.concatenate([part for f in fetches for part in (f.ids, f.places)], out=index.numpy())
        defaulted, at, offset = {}, 0, 0
        for (line, table, ids, places, deferred), size in zip(fetches, sizes, strict=True):
            part = rows.numpy()[offset:][: len(ids) * table.width].reshape(-1, table.width)
            if deferred:
                self._tiers.defaults.check(table.table)
                part[:], defaulted[line] = table.default_row, np.ones(len(places), np.bool_)
                table.count("default", len(places))
            elif (marks := self._tiers.fill(view, table, ids, part)) is not None:
                defaulted[line] = marks[places]
            admit = len(ids) if view.gpu[table.table.name].sets > 0 and not deferred else 0
            call[line, _ADMIT:] = admit, at, at + len(ids), offset // unit
            at, offset = at + len(ids) + len(places), offset + size
        index, rows = (part.to(self._device, non_blocking=True) for part in (index, rows))
        return index, rows.view(_UNITS[unit]), defaulted

    def _insert(self, name: str, ids: Ids, view: View) -> None:
        with torch.cuda.device(self._device):
            self._find(view, {name: torch.from_numpy(ids)}, counted=False)
