"""Marks the rows that FBGEMM's fused optimizers write, for `track="lookups"`."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torchrec.distributed.model_parallel import DMPCollection

from deltadeck.fingerprint.gpu.memory import allocate, is_uvm
from deltadeck.fingerprint.marking import mark_features
from deltadeck.train.capture.lookups.marks import LookupMarks
from deltadeck.train.integrations.torchrec.kernels import all_modules, fused_kernels, on_update
from deltadeck.train.state.pieces import new_memory

_WRITE_ONLY_LOOKUPS = {
    *("EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "LARS_SGD"),
    *("ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "PARTIAL_ROWWISE_LAMB"),
}


class _KernelMarks:
    """One array of flags for all of a kernel's tables, so that a step marks them in one pass."""

    def __init__(self, kernel: Any) -> None:
        rows = [spec[0] for spec in kernel.embedding_specs]
        starts, device = [0, *accumulate(rows)], kernel.current_device
        weights = kernel.split_embedding_weights()
        uvm = any(map(is_uvm, weights))
        self._flags = new_memory(allocate(starts[-1], device, uvm)).view(torch.bool).zero_()
        self._starts = torch.tensor([starts[t] for t in kernel.feature_table_map], device=device)
        self._fixed = self._flags.data_ptr(), starts[-1], self._starts.data_ptr(), len(self._starts)
        stateful = kernel.optimizer.name in _WRITE_ONLY_LOOKUPS
        states = (stateful and kernel.split_optimizer_states()) or [[] for _ in rows]
        self.tables = [
            LookupMarks(flags, [weight, *state])
            for flags, weight, state in zip(self._flags.split(rows), weights, states, strict=True)
        ]

    def mark(
        self,
        indices: torch.Tensor,
        offsets: torch.Tensor,
        per_sample_weights: object = None,
        feature_requires_grad: object = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        *_: object,
        **__: object,
    ) -> None:
        if not indices.numel():
            return
        if self._flags.is_cpu and not batch_size_per_feature_per_rank:
            # The operations below would take a few percent of a small model's step on a CPU.
            indices, offsets, features = indices.contiguous(), offsets.contiguous(), self._fixed[-1]
            ids = indices.data_ptr(), indices.element_size(), indices.numel()
            bounds = offsets.data_ptr(), offsets.element_size(), (offsets.numel() - 1) // features
            mark_features(*self._fixed, *ids, *bounds)
            return
        # Nothing here may block the host, as a list for an index or an assigned number would.
        if batch_size_per_feature_per_rank:
            sizes = map(sum, batch_size_per_feature_per_rank)
            last_bags = torch.tensor([*accumulate(sizes)], device="cpu")
            if offsets.is_cuda:
                last_bags = last_bags.pin_memory().to(offsets.device, non_blocking=True)
            ends = offsets[last_bags]
        else:
            bags = (len(offsets) - 1) // len(self._starts)
            ends = offsets[bags::bags].contiguous()
        places = torch.arange(len(indices), dtype=ends.dtype, device=indices.device)
        rows = self._starts[torch.bucketize(places, ends[:-1], right=True)]
        self._flags.index_fill_(0, rows.add_(indices).clamp_(0, len(self._flags) - 1), True)
        self._flags.index_fill_(0, self._starts, True)  # An id out of range becomes row 0.


def watch_kernels(model: nn.Module, hooks: ExitStack) -> Iterator[LookupMarks]:
    """The marks of each fused table, with a reason where they cannot be trusted."""
    averaged = [m for m in all_modules(model) if isinstance(m, DMPCollection)]
    replicas = {kernel for module in averaged for kernel in fused_kernels(module)}
    evicting = {kernel for module in managed(model) for kernel in fused_kernels(module)}
    for kernel in fused_kernels(model):
        watched, fallback_reason = _KernelMarks(kernel), None
        if kernel in replicas:
            fallback_reason = "it is averaged with its replicas"
        elif kernel in evicting:
            fallback_reason = "evictions reset its rows"
        elif kernel.optimizer.name not in _WRITE_ONLY_LOOKUPS:
            fallback_reason = f"{kernel.optimizer.name} may change rows that were not looked up"
        else:
            hooks.enter_context(on_update(kernel, watched.mark))
        for marks in watched.tables:
            marks.fallback_reason = fallback_reason
            yield marks


def managed(model: nn.Module) -> list[nn.Module]:
    """The modules that map raw ids to rows, and evict ids from them."""
    return [m for m in all_modules(model) if hasattr(m, "_managed_collision_collection")]
