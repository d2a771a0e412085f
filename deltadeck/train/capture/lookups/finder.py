"""Scans only the marked rows, and checks that this is enough."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn

from deltadeck.log import log
from deltadeck.train.capture.lookups.embeddings import watch_embeddings
from deltadeck.train.capture.lookups.marks import LookupMarks
from deltadeck.train.capture.scanner import Refresh, ShardState

_SAMPLE_STRIDE = 1021
_LEAST_SAMPLE = 64
_STRAY = (
    "rows changed that were not looked up. This checkpoint has them, but earlier ones may lack"
    " such changes"
)


class Lookups:
    def __init__(self, models: Sequence[nn.Module], replicated: bool, hooks: ExitStack) -> None:
        self._tables: list[LookupMarks] = []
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
        """Flag the marked rows. Some unmarked rows are read too: all of them, in an audit."""
        guided = self._match(shards)
        self._scans += 1
        for marks, own in guided.items():
            stride = min(max(len(marks.rows) // _LEAST_SAMPLE, 1), _SAMPLE_STRIDE)
            stride = 1 if thorough or marks.audits else stride
            for shard in own:
                shard.rows.only, shard.rows.sample = marks.rows, (self._scans % stride, stride)
        refresh(shards)
        failed = []
        for marks, own in guided.items():
            for shard in own:
                shard.rows.only = shard.rows.sample = None
            if marks.audits and (marks.frozen() or any(shard.tracker.changed for shard in own)):
                marks.audits -= 1
            if any(shard.tracker.strays for shard in own):
                marks.fallback_reason = _STRAY
                self._give_up(marks, own[0])
                failed += own
        if failed:
            refresh(failed)
        self._clear()

    def _clear(self) -> None:
        cleared = [marks for marks in self._tables if not marks.still_pending()]
        if cleared:
            torch._foreach_zero_([marks.flags for marks in cleared])
        for marks in cleared:
            marks.mark_pending()

    def _match(self, shards: Sequence[ShardState]) -> dict[LookupMarks, list[ShardState]]:
        """The shards that marks may stand for."""
        tables = {t.data_ptr(): m for m in self._tables for t in m.tensors() if not t.is_sparse}
        known, self._addresses = self._addresses, {}
        guided: dict[LookupMarks, list[ShardState]] = defaultdict(list)
        for shard in shards:
            address = self._addresses[shard] = shard.piece.tensor.data_ptr()
            marks = tables.get(address)
            if marks is None or not shard.piece.box.size:
                continue
            if marks.fallback_reason:
                self._give_up(marks, shard)
            elif (
                known.get(shard) == address
                and shard.tracker.group == 1
                and (shard.piece.box.rows, shard.device) == (len(marks.rows), marks.flags.device)
            ):
                guided[marks].append(shard)
        return guided

    def _give_up(self, marks: LookupMarks, shard: ShardState) -> None:
        if marks in self._tables:
            self._tables.remove(marks)
            log.warning("%s is scanned from now on: %s", shard.piece.name, marks.fallback_reason)
