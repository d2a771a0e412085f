"""Marks for `nn.Embedding` and `nn.EmbeddingBag`, and which optimizers they can follow."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from deltadeck.train.capture.lookups.marks import LookupMarks
from deltadeck.train.state.pieces import new_memory

_FORWARDS = nn.Embedding.forward, nn.EmbeddingBag.forward
_ROW_BY_ROW = {
    "torch.optim.sgd.SGD",
    "torch.optim.adagrad.Adagrad",
    "torch.optim.sparse_adam.SparseAdam",
    "torchrec.optim.rowwise_adagrad.RowWiseAdagrad",
}


class _Hook:
    """Kept apart from the marks, so that a deep copy of the model does not copy its optimizer."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.flags = new_memory(torch.empty(len(weight), dtype=torch.bool, device=weight.device))
        self.flags.zero_()
        self.unwritten = False
        """Whether rows have been looked up that no optimizer has stepped since."""

    def __call__(self, module: Any, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        if output.requires_grad or module.max_norm is not None:  # That writes, even in eval.
            ids = args[0] if args else kwargs["input"]
            self.mark(ids.values() if ids.is_nested else ids)
            if output.requires_grad:
                self.unwritten = True

    def mark(self, ids: torch.Tensor) -> None:
        rows = ids.reshape(-1).clamp(0, len(self.flags) - 1)
        self.flags.index_fill_(0, rows.to(self.flags.device, torch.int64), True)


class _Embedding(LookupMarks):
    def __init__(self, weight: torch.Tensor) -> None:
        self.weight, self.hook = weight, _Hook(weight)
        self.optimizer: Any = None
        super().__init__(self.hook.flags, [weight])

    def tensors(self) -> Sequence[torch.Tensor]:
        state = self.optimizer.state.get(self.weight, {}) if self.optimizer else {}
        return [self.weight, *(s for s in state.values() if torch.is_tensor(s) and s.dim())]

    def frozen(self) -> bool:
        return not self.weight.requires_grad

    def still_pending(self) -> bool:
        return self.hook.unwritten and self.weight.grad is None and self.optimizer is not None

    def mark_pending(self) -> None:
        if not self.hook.unwritten or (gradient := self.weight.grad) is None:
            return
        if gradient.is_sparse:
            self.hook.mark(gradient._indices()[0])
        else:
            self.flags |= gradient.any(dim=1).to(self.flags.device)


def watch_embeddings(
    modules: Iterable[nn.Module], evicting: set[nn.Module], replicated: bool, hooks: ExitStack
) -> list[LookupMarks]:
    holders: dict[torch.Tensor, list[nn.Module]] = defaultdict(list)
    for module in modules:
        for parameter in module._parameters.values():
            if type(parameter) is nn.Parameter:
                holders[parameter].append(module)
    tables: dict[int, _Embedding] = {}
    for weight, own in holders.items():
        plain = [m for m in own if type(m).forward in _FORWARDS and m.weight is weight]
        if not plain or not weight.numel() or weight.is_meta:
            continue
        marks = tables[id(weight)] = _Embedding(weight)
        if replicated:
            marks.fallback_reason = "it is not sharded, so it may get the other ranks' updates"
        elif len(plain) < len(own):
            marks.fallback_reason = "it is tied to a layer that uses all its rows"
        elif evicting.intersection(own):
            marks.fallback_reason = "evictions reset its rows"
        else:
            for module in plain:
                hooks.enter_context(module.register_forward_hook(marks.hook, with_kwargs=True))

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if hasattr(optimizer, "params"):  # TorchRec's wrappers; the optimizer within is seen too.
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (marks := tables.get(id(parameter))) and parameter.grad is not None:
                    marks.optimizer, marks.hook.unwritten = optimizer, False
                    marks.fallback_reason = marks.fallback_reason or _fallback_reason(
                        optimizer, group
                    )

    if tables:  # For every optimizer: one with no state need not be in the checkpoint.
        hooks.enter_context(register_optimizer_step_post_hook(after_step))
    return list(tables.values())


def _fallback_reason(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> str | None:
    kind = type(optimizer)
    if f"{kind.__module__}.{kind.__name__}" not in _ROW_BY_ROW:
        return f"{kind.__name__} may change rows that were not looked up"
    for option in ("momentum", "weight_decay"):
        if group.get(option):
            return f"{option} changes rows that were not looked up"
    return None
