"""The GPU tier: two launches and one wait for a lookup, however many tables it names.

Where a kernel can reach every row, `direct` does the lookup. Otherwise `probe` copies the hits and
lists the misses in pinned memory. The host fetches each missed row once, and `fill` puts those in
the reply and in the cache. A lock covers only the launches.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from deltadeck.mirror.version import Ids, Version
from deltadeck.serve.cache.host import distinct
from deltadeck.serve.cache.sets import Caches
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import TableView, View
from deltadeck.serve.gpu import cache
from deltadeck.serve.gpu import kernels as kernels
from deltadeck.serve.gpu.cache import GpuCache
from deltadeck.serve.gpu.direct import DirectReader, DirectTable
from deltadeck.serve.gpu.launcher import KEYS, UNITS, Kernels, Launcher, pinned
from deltadeck.serve.tensors import ServedTensor, as_served, from_array, torch_dtype, upload

Found = tuple[torch.Tensor, torch.Tensor | None]
"""Rows, and which of their ids got the default vector."""

_START, _COUNT, _OUT, _MISSED, _ADMIT = (
    field.value
    for field in (kernels.START, kernels.COUNT, kernels.OUT, kernels.MISSED, kernels.ADMIT)
)


def _aligned(size: int) -> int:
    return size + -size % 16


class _Span(NamedTuple):
    """Where one table's ids lie among those of a call, and where its rows begin in the reply."""

    start: int
    size: int
    out: int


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
        self._launcher = Launcher(device)
        self._direct = DirectReader(self._launcher)

    def compile(self, version: Version) -> None:
        self._launcher.compile({t.matrix.shape[1] for t in version.tables.values() if t.has_rows})

    def direct_tables(self, view: View) -> dict[str, DirectTable]:
        return self._direct.tables_of(view) if self._tiers.direct else {}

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

    def quick_lookup(self, view: View, name: str, ids: Any, by_row: bool) -> ServedTensor | None:
        """The short way for plain ids on the current device. Anything else gives None."""
        direct, index = view.direct.get(name), self._device.index
        if not (
            direct
            and type(ids) is torch.Tensor
            and ids.dtype is torch.int64
            and ids.is_cuda
            and ids.device.index == index == torch.cuda.current_device()
            and ids.is_contiguous()
            and ids.numel()
            and (by_row or not direct.table.keys)
        ):
            return None
        rows = ids.new_empty((*ids.shape, *direct.table.row_shape), dtype=direct.dtype)
        outside = self._direct.read_one(direct, ids, rows)
        marks = self._give_defaults(view, direct.table, ids, rows) if outside else None
        return as_served(rows, marks, view.step)

    def _up(self, array: np.ndarray) -> torch.Tensor:
        return upload(from_array(array), self._device)

    def _down(self, tensors: list[torch.Tensor]) -> list[Ids]:
        """Copy int64 tensors to the host, with one wait if any is on the device."""
        copies = [
            pinned(t.numel(), t.dtype).view(t.shape).copy_(t, non_blocking=True) if t.is_cuda else t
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
        tables = [view.of[name].by_row if counted else view.of[name].uncounted for name in wanted]
        compiled, spans = self._launcher.kernels_for(table.width for table in tables), []
        unit, count, size = compiled.unit, 0, 0
        for table, ids in zip(tables, wanted.values(), strict=True):
            spans.append(_Span(count, ids.numel(), size // unit))
            count, size = count + ids.numel(), size + _aligned(ids.numel() * table.width)
        flat = [ids.reshape(-1) for ids in wanted.values()]
        if any(ids.is_cuda for ids in flat):
            flat = [upload(ids, self._device) for ids in flat]
        ids = upload(torch.cat(flat) if len(flat) > 1 else flat[0].contiguous(), self._device)
        out = torch.empty(size // unit, dtype=UNITS[unit], device=self._device)
        parts = [
            out[span.out : span.out + span.size * table.width // unit]
            for table, span in zip(tables, spans, strict=True)
        ]
        if wanted.keys() <= view.direct.keys():
            direct, marks = [view.direct[name] for name in wanted], {}
            lines = [table.line(unit, *span) for table, span in zip(direct, spans, strict=True)]
            call, counts = self._up(np.array(lines, np.int64)), [span.size for span in spans]
            for line in self._direct.read(direct, compiled, call, ids, counts, out):
                own = ids[spans[line].start :][: counts[line]]
                marks[line] = self._give_defaults(view, tables[line], own, parts[line])
        else:
            marks = self._probe_and_fill(view, tables, compiled, spans, ids, out, counted)

        found = {}
        for line, ((name, ids), table) in enumerate(zip(wanted.items(), tables, strict=True)):
            rows = parts[line].view(torch_dtype(table.table.dtype))
            defaulted = marks[line].view(ids.shape) if line in marks else None
            found[name] = rows.view((*ids.shape, *table.row_shape)), defaulted
        return found

    def _give_defaults(
        self, view: View, table: TableView, ids: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        """Complete the rows of a direct lookup, and mark the ids that are out of range."""
        outside = (ids < 0) | (ids >= len(table.table.matrix))
        if not self._tiers.defaults.check(table.table):
            self._tiers.check_outside(view, table, ids[outside].cpu().numpy())
        matrix = rows.view(-1).view(torch.uint8).view(-1, table.width)
        torch.where(outside.view(-1, 1), self._up(table.default_row), matrix, out=matrix)
        return outside

    def _probe_and_fill(
        self,
        view: View,
        tables: list[TableView],
        compiled: Kernels,
        spans: list[_Span],
        ids: torch.Tensor,
        out: torch.Tensor,
        counted: bool,
    ) -> dict[int, torch.Tensor]:
        """Fill `out`. For each line that has any, it marks the ids that got the default vector."""
        caches: list[GpuCache] = [view.gpu[table.table.name] for table in tables]
        lines = [
            (*each.fields(compiled.unit), *span, 0, 0, 0, 0, 0)
            for each, span in zip(caches, spans, strict=True)
        ]
        missed_ids, places = pinned(len(ids), torch.int64), torch.empty_like(ids)
        launcher, tile = self._launcher, compiled.tile
        grid = -(-max(span.size for span in spans) // KEYS), len(lines), 1
        on_host = pinned(len(lines) * kernels.FIELDS.value, torch.int64)
        call = on_host.numpy().reshape(len(lines), -1)
        call[:] = lines
        on_device = on_host.to(self._device, non_blocking=True)
        with launcher as stream:
            turn, handle = launcher.turn, stream.cuda_stream
            compiled.probe[grid](on_device, ids, out, missed_ids, places, *tile, stream=handle)
        on_host.copy_(on_device, non_blocking=True)
        launcher.wait(stream, turn)  # The one wait.
        if not (fetches := self._plan(view, tables, call, missed_ids.numpy(), counted)):
            return {}

        index, rows, defaulted = self._fetch(view, fetches, call, compiled.unit)
        grid = -(-int(call[:, _MISSED].max()) // KEYS), len(lines), 1
        on_device.copy_(on_host, non_blocking=True)
        with launcher:
            arguments = on_device, index, rows, out, places, launcher.turn, *tile
            compiled.fill[grid](*arguments, stream=handle)
            for each, admitted in zip(caches, call[:, _ADMIT].tolist(), strict=True):
                if each.note_misses(admitted):
                    each.age()
        marks = {}
        for line, values in defaulted.items():
            start, count, missed = call[line, [_START, _COUNT, _MISSED]].tolist()
            mask = torch.zeros(count, dtype=torch.bool, device=self._device)
            marks[line] = mask.scatter_(0, places[start:][:missed], self._up(values))
        return marks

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
        rows = pinned(sum(sizes), torch.uint8)
        index = pinned(sum(len(f.ids) + len(f.places) for f in fetches), torch.int64)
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
        return index, rows.view(UNITS[unit]), defaulted

    def _insert(self, name: str, ids: Ids, view: View) -> None:
        with torch.cuda.device(self._device):
            self._find(view, {name: torch.from_numpy(ids)}, counted=False)
