"""Managed-collision tables, whose rows are given out to raw ids as these are seen."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed._shard.sharded_tensor.shard import Shard
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from deltadeck.train.integrations.torchrec.kernels import all_modules
from deltadeck.train.state.adapters import Adapter, IdMap
from deltadeck.verify.id_order import IDS, ROWS

_COUNTERS = ("_current_iter", "_last_eviction_iter", "_input_history_buffer_size")
_MODULES = "_managed_collision_collection._managed_collision_modules."


def collision_modules(model: nn.Module) -> list[Any]:
    return [m for m in all_modules(model) if isinstance(m, MCHManagedCollisionModule)]


def named_collision_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Those of a model's collections, each with the prefix of its keys in the state dict."""
    if isinstance(module, DistributedModelParallel):  # Its state dict names no wrapper.
        module = module.module
        module = module.module if isinstance(module, DistributedDataParallel) else module
    if isinstance(module, MCHManagedCollisionModule) and _MODULES in prefix:
        yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from named_collision_modules(child, f"{prefix}{name}.")


def id_map(prefix: str, module: Any, keys: Any) -> IdMap | None:
    """None unless the state dict, which has these keys, also holds the table's vectors."""
    collection, _, table = prefix.partition(_MODULES)
    for kind in ("embedding_bags", "embeddings"):
        if (key := f"{collection}_embedding_module.{kind}.{table}weight") in keys:
            place = module._output_global_offset, module._zch_size
            return IdMap(key, prefix, *place, partial(_owns, module))
    return None


def in_row_order(state: dict[str, Any], prefix: str, module: Any) -> dict[str, Any]:
    """A map's tensors with an entry for each row in turn, or nothing if that would lose its order.

    A stable sort by id must give the map back, as it does for every map that TorchRec makes.
    """
    ids, rows = getattr(module, IDS), getattr(module, ROWS) - module._output_global_offset
    in_order = (ids[:-1] < ids[1:]) | ((ids[:-1] == ids[1:]) & (rows[:-1] < rows[1:]))
    order = torch.full_like(rows, -1)
    order[rows.clamp(0, len(rows) - 1)] = torch.arange(len(rows), device=rows.device)
    if not (in_order.all() & (order >= 0).all() & (rows >= 0).all() & (rows < len(rows)).all()):
        return {}
    names = [
        name for name in module._buffers if name.startswith("_mch_") and prefix + name in state
    ]
    return {prefix + n: _like(state[prefix + n], getattr(module, n)[order]) for n in names}


def is_in_row_order(state: dict[str, Any], prefix: str, module: Any) -> bool:
    rows = state[prefix + ROWS]
    rows = rows.local_shards()[0].tensor if isinstance(rows, ShardedTensor) else rows
    first = module._output_global_offset
    return torch.equal(rows, torch.arange(first, first + len(rows), device=rows.device))


def _like(original: Any, local: torch.Tensor) -> Any:
    if not isinstance(original, ShardedTensor):
        return local
    shards = [Shard(local, original.local_shards()[0].metadata)]
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, original.metadata(), original._process_group
    )


def _owns(module: Any, ids: torch.Tensor) -> torch.Tensor:
    """Ask the operator that sends ids to ranks in training."""
    segments = [first for first in module._init_output_segments_tensor.tolist() if first >= 0]
    count = len(segments) - 1
    if count == 1 or not len(ids):
        return torch.ones_like(ids, dtype=torch.bool)
    lengths, _, _, _, places = torch.ops.fbgemm.block_bucketize_sparse_features(
        ids.new_tensor([len(ids)]),
        ids,
        bucketize_pos=False,
        sequence=True,
        block_sizes=ids.new_tensor([-(-module.input_size() // module.buckets())]),
        total_num_blocks=ids.new_tensor([module.buckets()]),
        my_size=count,
        keep_orig_idx=True,
    )
    ranks = torch.searchsorted(lengths.cumsum(0), places, right=True)
    return ranks == segments.index(module._output_global_offset)


class CollisionHistory(Adapter):
    """The ids seen since the last eviction. They decide the next, and no state dict has them."""

    def save(self) -> Any:
        return [
            {
                "counters": [getattr(module, name) for name in _COUNTERS],
                "history": {
                    name: buffer[: module._current_history_buffer_offset]
                    for name, buffer in _history(module).items()
                },
            }
            for module in collision_modules(self.target)
        ]

    def load(self, value: Any) -> None:
        for module, saved in zip(collision_modules(self.target), value, strict=True):
            for name, counter in zip(_COUNTERS, saved["counters"], strict=True):
                setattr(module, name, counter)
            module._current_history_buffer_offset = 0
            for name, seen in saved["history"].items():
                size = module._input_history_buffer_size
                buffer = torch.zeros(size, dtype=seen.dtype, device=module.device)
                buffer[: len(seen)] = seen
                module._current_history_buffer_offset = len(seen)
                if name == "accumulator":
                    module._history_accumulator = buffer
                else:
                    module.register_buffer(f"_history_{name}", buffer, persistent=False)
                    module._history_metadata[name] = buffer

    def regroup(self, of_ranks: Callable[[], list[Any]]) -> Any:
        saved, value = zip(*of_ranks(), strict=True), []
        for module, parts in zip(collision_modules(self.target), saved, strict=True):
            seen = [part["history"] for part in parts if part["history"]]
            history = {name: torch.cat([own[name] for own in seen]) for name in (seen or [()])[0]}
            if history:
                mine = _owns(module, history["accumulator"])
                history = {name: column[mine] for name, column in history.items()}
            counters = zip(*(part["counters"] for part in parts), strict=True)
            iteration, last_eviction, size = map(max, counters)
            if history:  # Fewer ranks see more ids each.
                size = max(size * -(-len(parts) // module.buckets()), len(history["accumulator"]))
            value.append({"counters": [iteration, last_eviction, size], "history": history})
        return value


def _history(module: Any) -> dict[str, torch.Tensor]:
    if module._input_history_buffer_size < 0:  # It is made at the first batch.
        return {}
    return {"accumulator": module._history_accumulator, **module._history_metadata}
