"""Modules, and what a user keeps beside them: bare tensors and plain dicts."""

from functools import cache
from typing import Any

import torch
from torch import nn

from deltadeck.store.format.nodes import Path
from deltadeck.train.state.adapters.base import Adapter, local_bytes

_MODULE_METHODS = ("state_dict", "load_state_dict", "_save_to_state_dict", "set_extra_state")
_MODULE_LOADERS = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)


class TensorAdapter(Adapter):
    def save(self) -> Any:
        return self.target

    def load(self, value: Any) -> None:
        if value is not self.target:
            with torch.no_grad():
                self.target.copy_(value)

    def fixed(self) -> set[Path]:
        return {()}

    def in_place(self, tensor: torch.Tensor) -> bool:
        return True

    def transparent(self) -> bool:
        return True

    def size(self) -> int:
        return local_bytes(self.target)


class DictAdapter(Adapter):
    """A plain dict. It stays the same object, and so do its tensors where they fit."""

    def save(self) -> Any:
        return self.target

    def load(self, value: Any) -> None:
        if not isinstance(value, dict):
            raise TypeError(f"it was saved as a {type(value).__name__}, not a dict")
        self.target.clear()
        for key, item in value.items():  # A Counter's `update` would add.
            self.target[key] = item

    def in_place(self, tensor: torch.Tensor) -> bool:
        return tensor.is_contiguous() and tensor.grad_fn is None

    def transparent(self) -> bool:
        return True


class ModuleAdapter(Adapter):
    def transparent(self) -> bool:
        return all(map(_loads_by_copying, self.target.modules()))

    def fixed(self) -> set[Path]:
        return {(name,) for name, _ in self.target.named_parameters(remove_duplicate=False)}

    def in_place(self, tensor: torch.Tensor) -> bool:
        return True

    def size(self) -> int:
        return sum(map(local_bytes, (*self.target.parameters(), *self.target.buffers())))

    def collective(self) -> bool:
        replicated = torch.nn.parallel.DistributedDataParallel
        return any(isinstance(m, replicated) for m in self.target.modules()) or super().collective()


def _loads_by_copying(module: nn.Module) -> bool:
    hooked = (
        module._state_dict_pre_hooks
        or module._state_dict_hooks
        or module._load_state_dict_pre_hooks
        or module._load_state_dict_post_hooks
    )
    own = vars(module)
    patched = "state_dict" in own or "load_state_dict" in own or "_load_from_state_dict" in own
    kind: Any = type(module)
    return not (hooked or patched) and _has_stock_methods(kind)


@cache
def _has_stock_methods(kind: Any) -> bool:
    return kind._load_from_state_dict in _MODULE_LOADERS and all(
        getattr(kind, name) is getattr(nn.Module, name) for name in _MODULE_METHODS
    )
