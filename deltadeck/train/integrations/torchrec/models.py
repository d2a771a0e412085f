"""Models with sharded or managed-collision tables."""

from itertools import accumulate
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed._shard.sharded_tensor.metadata import ShardedTensorMetadata, TensorProperties
from torch.distributed._shard.sharded_tensor.shard import Shard

from deltadeck.store.format.nodes import Path
from deltadeck.train.integrations.torchrec import collisions
from deltadeck.train.integrations.torchrec.kernels import reset_caches
from deltadeck.train.state.adapters import IdMap, ModuleAdapter
from deltadeck.train.state.pieces import is_sharded, pieces_of
from deltadeck.verify.id_order import ROWS


class TorchRecModel(ModuleAdapter):
    """Its `state_dict` flushes UVM caches and its `load_state_dict` purges them.

    Its id maps are saved in the order of their rows, for the reason that `verify.id_order` gives.
    """

    def __init__(self, target: nn.Module, sharded: bool) -> None:
        super().__init__(target)
        self._sharded = sharded
        self._maps = dict(collisions.named_collision_modules(target))
        self._loaded_sorted: set[str] = set()
        """The maps that the last checkpoint loaded had in TorchRec's order, as format 1 does."""

    def save(self) -> Any:
        return self._state(keep_sorted=set())

    def peek(self) -> Any:
        return self._state(self._loaded_sorted)

    def load(self, value: Any) -> None:
        self._loaded_sorted = {
            prefix
            for prefix, module in self._maps.items()
            if prefix + ROWS in value and not collisions.is_in_row_order(value, prefix, module)
        }
        if self._sharded:
            _join_column_shards(self.target, value)
        # DistributedModelParallel only returns the keys that a module would raise.
        keys = self.target.load_state_dict(value)
        if keys and (keys.missing_keys or keys.unexpected_keys):
            raise ValueError(f"missing {keys.missing_keys}, unexpected {keys.unexpected_keys}")
        for module in self._maps.values():
            module._sort_mch_buffers()
        reset_caches(self.target)

    def transparent(self) -> bool:
        return False

    def collective(self) -> bool:
        return self._sharded or super().collective()

    def rigid(self, path: Path) -> bool:
        # Each rank gives out its own rows, by rules that are known only for sorted maps.
        return "_managed_collision_modules." in path[0]

    def id_maps(self) -> list[IdMap]:
        keys = self.target.state_dict().keys() if self._maps else ()
        found = (collisions.id_map(prefix, module, keys) for prefix, module in self._maps.items())
        return list(filter(None, found))

    def _state(self, keep_sorted: set[str]) -> Any:
        state = self.target.state_dict()
        for prefix, module in self._maps.items():
            if prefix not in keep_sorted and prefix + ROWS in state:
                state.update(collisions.in_row_order(state, prefix, module))
        return state


def _join_column_shards(model: nn.Module, state: dict[str, Any]) -> None:
    """Where a rank's shards of a table lie end to end in its parameter, give that as one shard.

    TorchRec would otherwise concatenate them into a second copy, only to copy that back.
    """
    for key, parameter in model.named_parameters():
        pieces = pieces_of(state[key], key) if key in state and is_sharded(state[key]) else []
        if len(pieces) < 2:
            continue
        whole, sizes = parameter.data, [piece.tensor.nbytes for piece in pieces]
        ends = list(accumulate(sizes, initial=whole.data_ptr()))
        if sum(sizes) == whole.nbytes and [p.tensor.data_ptr() for p in pieces] == ends[:-1]:
            place = ShardMetadata([0, 0], [*whole.shape], f"rank:{dist.get_rank()}/{whole.device}")
            metadata = ShardedTensorMetadata([place], whole.size(), TensorProperties(whole.dtype))
            state[key] = ShardedTensor._init_from_local_shards_and_global_metadata(
                [Shard(whole, place)], metadata
            )
