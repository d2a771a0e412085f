"""Optimizers that follow torch's interface."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from deltadeck.store.format.nodes import Path
from deltadeck.train.state.adapters.base import Adapter, local_bytes
from deltadeck.train.state.pieces import is_sharded


class Trainer(NamedTuple):
    """What updates a parameter."""

    optimizer: torch.optim.Optimizer | None
    """None if it is fused into an embedding kernel."""
    group: dict[str, Any]
    parameter: torch.Tensor


class OptimizerAdapter(Adapter):
    def load(self, value: Any) -> None:
        optimizer = self.target
        options = [set(group) & set(optimizer.defaults) for group in optimizer.param_groups]
        optimizer.load_state_dict(value)
        for needed, group in zip(options, optimizer.param_groups, strict=False):
            if lacking := sorted(needed - set(group)):
                raise ValueError(f"it was saved by another optimizer, which has no {lacking[0]}")
        # torch casts state to its parameter's dtype, which loses fp32 state of bf16 weights.
        for number, parameter in enumerate(self._parameters()):
            if number in value.get("state", ()) and parameter in optimizer.state:
                state = optimizer.state[parameter]
                state.update(_uncast(value["state"][number], state))

    def in_place(self, tensor: torch.Tensor) -> bool:
        return True

    def transparent(self) -> bool:
        optimizer = self.target
        hooks = (value for name, value in vars(optimizer).items() if "state_dict" in name)
        return type(optimizer).__module__.startswith("torch.optim.") and not any(hooks)

    def model_for(self, path: Path) -> torch.Tensor | None:
        if len(path) < 3 or path[0] != "state" or type(path[1]) is not int or path[1] < 0:
            return None
        number = path[1]
        for group in self.target.param_groups:
            if number < len(group["params"]):
                return group["params"][number]  # type: ignore[no-any-return]
            number -= len(group["params"])
        return None

    def parameters(self) -> dict[int | str, torch.Tensor]:
        """The parameters, by the keys that their state has in the state dict."""
        return dict(enumerate(self._parameters()))

    def trainers(self) -> dict[int | str, Trainer]:
        """What updates each parameter, by the same keys."""
        groups = self.target.param_groups
        return dict(enumerate(Trainer(self.target, g, p) for g in groups for p in g["params"]))

    def set_steps(self, steps: Mapping[int | str, int]) -> None:
        """Say how many steps these parameters have had, if their state has no place for that."""

    def groups(self) -> dict[str, dict[str, Any]]:
        """The live parameter groups, by names that are the same in every run."""
        return {f"group {number}": group for number, group in enumerate(self.target.param_groups)}

    def options_changed(self) -> None:
        """Pass on what was just written to the groups, if the optimizer keeps it elsewhere too."""

    def size(self) -> int:
        # A guess, since most state is made at the first step.
        return sum(map(local_bytes, self._parameters()))

    def collective(self) -> bool:
        return any(map(is_sharded, self._parameters()))

    def watch(self, on_step: Callable[..., None], hooks: ExitStack) -> None:
        if hasattr(self.target, "_optimizer_step_post_hooks"):
            hooks.enter_context(self.target.register_step_post_hook(on_step))

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self.target.param_groups for p in group["params"]]


def _uncast(saved: Any, loaded: Any) -> Any:
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {k: _uncast(saved[k], v) if k in saved else v for k, v in loaded.items()}
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(saved) == len(loaded):
        return type(saved)(map(_uncast, saved, loaded))
    return saved if isinstance(saved, str) else loaded
