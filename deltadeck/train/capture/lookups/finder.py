"""Scans only the marked rows, and checks that this is enough."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from deltadeck.log import log
from deltadeck.train.capture.lookups.embeddings import watch_embeddings
from deltadeck.train.capture.lookups.marks import Marks
from deltadeck.train.capture.scanner import Refresh, ShardState

_SAMPLE_STRIDE = 1021
_LEAST_SAMPLE = 64
_STRAY = (
    "rows changed that were not looked up. This checkpoint has them, but earlier ones may lack"
    " such changes"
)


class Lookups:
    def __init__(self, models: Sequence[nn.Module], replicated: bool, hooks: ExitStack) -> None:
        self._tables: list[Marks] = []
        evicting: set[nn.Module] = set()
        if "torchrec" in sys.modules:
            from deltadeck.train.integrations.torchrec.marks import managed, watch_kernels

            root = nn.ModuleList(models)
            self._tables += watch_kernels(root, hooks)
            evicting = {module for parent in managed(root) for module in parent.modules()}
        modules = dict.fromkeys(module for model in models for module in model.modules())
        self._tables += watch_embeddings(modules, evicting, replicated, hooks)
        if not self._tables and not replicated:
            log.warning('track="lookups" finds no embedding table to hook, so all is scanned')
        self._addresses: dict[ShardState, int] = {}
        """Where each shard lay at the last scan. Marks say nothing of other memory."""
        self._scans = 0

    def __call__(self, shards: Sequence[ShardState], refresh: Refresh, thorough: bool) -> None:
        guided = self._match(shards)
        marked = {shard: marks.rows for marks, own in guided.items() for shard in own}
        failed: set[Marks] = set()
        self._scans += 1
        with ExitStack() as samples:
            for marks, own in guided.items():
                samples.enter_context(self._sampling(marks, own, failed))
            refresh([(shard, marked.get(shard)) for shard in shards])
        audited = [marks for marks in guided if thorough or marks.audits or marks in failed]
        for marks in audited:
            if marks.frozen() or any(shard.tracker.changed for shard in guided[marks]):
                marks.audits = max(marks.audits - 1, 0)
        refresh([(shard, None) for marks in audited for shard in guided[marks]])
        for marks in audited:
            if marks in failed or any(shard.tracker.changed for shard in guided[marks]):
                marks.fallback_reason = _STRAY
                self._give_up(marks, guided[marks][0])
        for marks in self._tables:
            marks.clear()

    def _match(self, shards: Sequence[ShardState]) -> dict[Marks, list[ShardState]]:
        """The shards that marks may stand for."""
        tables = {t.data_ptr(): m for m in self._tables for t in m.tensors() if not t.is_sparse}
        known, self._addresses = self._addresses, {}
        guided: dict[Marks, list[ShardState]] = defaultdict(list)
        for shard in shards:
            address = self._addresses[shard] = shard.piece.tensor.data_ptr()
            marks = tables.get(address)
            if marks is None or not shard.piece.box.size:
                continue
            if marks.fallback_reason:
                self._give_up(marks, shard)
            elif known.get(shard) == address and (shard.piece.box.rows, shard.device) == (
                len(marks.flags),
                marks.flags.device,
            ):
                guided[marks].append(shard)
        return guided

    @contextmanager
    def _sampling(self, marks: Marks, own: list[ShardState], failed: set[Marks]) -> Iterator[None]:
        """Have a scan read some unmarked rows too, others each time, and see if they changed."""
        flags = marks.rows
        stride = min(max(len(flags) // _LEAST_SAMPLE, 1), _SAMPLE_STRIDE)
        sample = slice(self._scans % stride, None, stride)
        unmarked = ~flags[sample]

        def fingerprints() -> list[Any]:
            return [shard.tracker.fingerprints[sample][unmarked] for shard in own]

        before, flags[sample] = fingerprints(), True
        yield
        flags[sample] = ~unmarked
        if any((old != new).any() for old, new in zip(before, fingerprints(), strict=True)):
            failed.add(marks)

    def _give_up(self, marks: Marks, shard: ShardState) -> None:
        if marks in self._tables:
            self._tables.remove(marks)
            log.warning("%s is scanned from now on: %s", shard.piece.name, marks.fallback_reason)
