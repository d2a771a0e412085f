"""The members of a `state`: how each kind gives up its state and takes it back."""

from collections.abc import Mapping
from typing import Any

import torch

from deltadeck.errors import ConfigError, StateError
from deltadeck.store.format.nodes import RNG, is_users
from deltadeck.train.state.adapters.base import Adapter, IdMap
from deltadeck.train.state.adapters.generators import GeneratorAdapter, RngAdapter
from deltadeck.train.state.adapters.loaders import LoaderAdapter
from deltadeck.train.state.adapters.models import DictAdapter, ModuleAdapter, TensorAdapter
from deltadeck.train.state.adapters.optimizers import OptimizerAdapter, Trainer

__all__ = [
    "Adapter",
    "DictAdapter",
    "GeneratorAdapter",
    "IdMap",
    "LoaderAdapter",
    "ModuleAdapter",
    "OptimizerAdapter",
    "RngAdapter",
    "TensorAdapter",
    "Trainer",
    "adapters_of",
]


def adapters_of(state: Mapping[str, Any]) -> dict[str, Adapter]:
    """The user's state, and the generators last, so that nothing draws from them after a load."""
    if not isinstance(state, Mapping) or not state:
        raise ConfigError('state must map names to things, as {"model": model, "optimizer": opt}')
    adapters = {}
    for name, target in state.items():
        if not isinstance(name, str) or not is_users(name):
            raise ConfigError(f"{name!r} cannot name a part of the state; use another string")
        adapters[name] = _adapter(name, target)
    return {**adapters, RNG: RngAdapter(None)}


def _adapter(name: str, target: Any) -> Adapter:
    if isinstance(target, torch.Tensor):
        return TensorAdapter(target)
    if isinstance(target, torch.Generator):
        return GeneratorAdapter(target)
    if isinstance(target, dict) and not hasattr(target, "load_state_dict"):
        if hasattr(target, "_metadata") or {"state", "param_groups"} <= target.keys():
            raise StateError(
                f'state["{name}"] is a state dict, which training would leave behind; give the'
                " module or optimizer itself"
            )
        return DictAdapter(target)
    if not all(callable(getattr(target, m, None)) for m in ("state_dict", "load_state_dict")):
        is_loader = isinstance(target, torch.utils.data.DataLoader)
        raise StateError(
            f'state["{name}"] is a {type(target).__name__}, which cannot be restored in place; give'
            + (
                " torchdata's StatefulDataLoader instead"
                if is_loader
                else " a tensor, a dict, or an object with state_dict() and load_state_dict()"
            )
        )
    if isinstance(target, torch.nn.Module):
        return ModuleAdapter(target)
    if isinstance(target, torch.optim.Optimizer):
        return OptimizerAdapter(target)
    if isinstance(target, torch.utils.data.DataLoader):
        return LoaderAdapter(target)
    return Adapter(target)
