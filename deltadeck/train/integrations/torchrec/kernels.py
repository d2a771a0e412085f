"""FBGEMM's table-batched kernels, which hold the tables and run the fused optimizers."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.utils.hooks import RemovableHandle


def all_modules(root: nn.Module) -> Iterator[nn.Module]:
    """Yield each module once, with those that a sharded module hides from `modules()`."""
    seen, stack = set(), [root]
    while stack:
        module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield module
            stack += [*module.children(), *vars(module).get("_lookups", ())][::-1]


def fused_kernels(root: nn.Module) -> list[Any]:
    return [m for m in all_modules(root) if isinstance(m, SplitTableBatchedEmbeddingBagsCodegen)]


def on_update(kernel: nn.Module, call: Callable[..., None]) -> RemovableHandle:
    """Pass each forward pass's arguments to `call`, just before its backward pass writes rows."""

    def after_forward(_: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda _: call(*args, **kwargs))

    return kernel.register_forward_hook(after_forward, with_kwargs=True)


def reset_caches(root: nn.Module) -> None:
    """Empty the UVM caches, and forget the batches that were prefetched into them.

    TorchRec's `load_state_dict` empties a cache, but leaves each prefetched batch's cache slots
    queued and locked. The next batch would then read the slots of one that was discarded.
    """
    for kernel in fused_kernels(root):
        kernel.reset_cache_states()
        kernel.lxu_cache_locking_counter.zero_()
        kernel.lxu_cache_locations = kernel.lxu_cache_locations_empty
        kernel.lxu_cache_locations_list.clear()
        kernel.timesteps_prefetched.clear()
        kernel.prefetched_info_list.clear()
