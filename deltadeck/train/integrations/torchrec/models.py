"""Models with sharded or managed-collision tables."""

from typing import Any

import torch
from torch import nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from deltadeck.store.format.nodes import Path
from deltadeck.train.integrations.torchrec.kernels import all_modules, reset_caches
from deltadeck.train.state.adapters import Adapter, ModuleAdapter

_COUNTERS = ("_current_iter", "_last_eviction_iter", "_input_history_buffer_size")


class ShardedModel(ModuleAdapter):
    """Its `state_dict` flushes UVM caches and its `load_state_dict` purges them."""

    def load(self, value: Any) -> None:
        # DistributedModelParallel only returns the keys that a module would raise.
        keys = self.target.load_state_dict(value)
        if keys and (keys.missing_keys or keys.unexpected_keys):
            raise ValueError(f"missing {keys.missing_keys}, unexpected {keys.unexpected_keys}")
        reset_caches(self.target)

    def transparent(self) -> bool:
        return False

    def collective(self) -> bool:
        return True

    def rigid(self, path: Path) -> bool:
        # Ids go to a rank by their hash, and each rank sorts its own.
        return "_managed_collision_modules." in path[0]


def collision_modules(model: nn.Module) -> list[Any]:
    return [m for m in all_modules(model) if isinstance(m, MCHManagedCollisionModule)]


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


def _history(module: Any) -> dict[str, torch.Tensor]:
    if module._input_history_buffer_size < 0:  # It is made at the first batch.
        return {}
    return {"accumulator": module._history_accumulator, **module._history_metadata}
