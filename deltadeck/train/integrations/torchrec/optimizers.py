"""`KeyedOptimizer`, with all that combine and wrap it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torchrec.optim.keyed import KeyedOptimizer, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer

from deltadeck.store.format.nodes import Path
from deltadeck.train.integrations.torchrec.kernels import on_update
from deltadeck.train.state.adapters import Adapter, OptimizerAdapter, Trainer
from deltadeck.train.state.tree import Scattered


def _inner(optimizer: Any) -> list[Any]:
    if not isinstance(optimizer, KeyedOptimizer):
        return []
    wrapped = getattr(optimizer, "_optimizer", None)
    return [wrapped] if wrapped else [part for _, part in getattr(optimizer, "_optims", ())]


def parts(optimizer: Any) -> Iterator[Any]:
    """An optimizer and all within it, the inner ones first."""
    for inner in _inner(optimizer):
        yield from parts(inner)
    yield optimizer


def kernel_of(optimizer: Any) -> Any:
    """The kernel that runs this optimizer, if it is a fused one."""
    return getattr(optimizer, "_emb_module", None)


def is_plain(optimizer: Any) -> bool:
    return not isinstance(optimizer, KeyedOptimizer)


def _keys(optimizer: Any) -> dict[int, str]:
    return {id(parameter): key for key, parameter in optimizer.params.items()}


class Keyed(OptimizerAdapter):
    """A rank's state dict has only the tables that it holds, so the keys depend on the plan."""

    remedy = "a fused optimizer keeps state for each shard, so split the table as it was"

    def __init__(self, target: Any, steps_in_backward: bool) -> None:
        super().__init__(target)
        self._steps_in_backward = steps_in_backward

    def save(self) -> Any:
        self._refresh_wrappers()
        value = self.target.state_dict()
        value.pop("param_groups", None)  # They follow the plan; `Options` has their content.
        return {**value, "state": Scattered(value["state"])}

    def load(self, value: Any) -> None:
        optimizer, saved, keys = self.target, value["state"], _keys(self.target)
        for part in parts(optimizer):
            if is_plain(part):
                held = [p for group in part.param_groups for p in group["params"]]
            else:
                held = [part._warmup_param] if isinstance(part, WarmupOptimizer) else []
            for parameter in held:
                if key := keys.get(id(parameter)):
                    _make_room(part.state, parameter, key, saved.get(key))
        self._refresh_wrappers()
        live = optimizer.state_dict()
        for key in saved.keys() - live["state"].keys():
            if saved[key]:
                raise ValueError(f"it does not train {key}")
        own = {key: saved.get(key, {}) for key in live["state"]}
        optimizer.load_state_dict({**live, **value, "state": own})

    def collective(self) -> bool:
        return True

    def transparent(self) -> bool:
        return False

    def kind(self) -> str:
        return "+".join(type(part).__name__ for part in parts(self.target) if is_plain(part))

    def parameters(self) -> dict[int | str, torch.Tensor]:
        return dict(self.target.params)

    def trainers(self) -> dict[int | str, Trainer]:
        keys = _keys(self.target)
        return {
            keys[id(parameter)]: Trainer(part if is_plain(part) else None, group, parameter)
            for part in parts(self.target)
            for group in ([] if _inner(part) else part.param_groups)
            for parameter in group["params"]
            if id(parameter) in keys
        }

    def set_steps(self, steps: Mapping[int | str, int]) -> None:
        for keys, _, kernel in _groups(self.target):
            if kernel and (own := [steps[key] for key in keys if key in steps]):
                _set_iteration(kernel, max(own))

    def groups(self) -> dict[str, dict[str, Any]]:
        return {
            f"fused {key}" if kernel else key: group
            for keys, group, kernel in _groups(self.target)
            for key in (keys if kernel else keys[:1])
        }

    def options_changed(self) -> None:
        for part in parts(self.target):
            if isinstance(part, WarmupOptimizer):
                part.post_load_state_dict()  # It sets the rates by its own schedule.
        for _, group, kernel in _groups(self.target):
            if kernel:
                kernel.set_learning_rate(group["lr"])

    def model_for(self, path: Path) -> torch.Tensor | None:
        parameter = self.target.params.get(path[1]) if len(path) > 2 else None
        return None if hasattr(parameter, "local_shards") else parameter

    def watch(self, on_step: Callable[..., None], hooks: ExitStack) -> None:
        for part in parts(self.target):
            if is_plain(part):
                OptimizerAdapter(part).watch(on_step, hooks)
            elif self._steps_in_backward and (kernel := kernel_of(part)):
                hooks.enter_context(on_update(kernel, on_step))

    def _refresh_wrappers(self) -> None:
        """A wrapper around a CombinedOptimizer has a copy of its state, which misses new keys."""
        for part in parts(self.target):
            if isinstance(part, OptimizerWrapper):
                part.state.update(part._optimizer.state)


def _make_room(state: dict[Any, Any], parameter: torch.Tensor, key: str, saved: Any) -> None:
    """A KeyedOptimizer loads only into state that exists, and most make theirs at a first step."""
    live = state.get(parameter)
    if saved is None:
        if live and "step" in live and not live["step"]:  # It is made up front, as by Adagrad.
            raise ValueError(f"{key} was saved with no state of this optimizer")
        state.pop(parameter, None)
    elif any(str(name).endswith(".momentum1") for name in saved):
        raise ValueError(f"{key} was trained by a fused optimizer, whose state no other can take")
    elif live and live.keys() != saved.keys():
        raise ValueError(f"{key} was saved by another optimizer, which keeps {list(saved)}")
    elif not live or all(isinstance(item, torch.Tensor) for item in live.values()):
        state[parameter] = saved


class Options(Adapter):
    """What a KeyedOptimizer's state dict omits: learning rates, step counters and warm-up."""

    def save(self) -> Any:
        groups = Scattered()
        for keys, group, kernel in _groups(self.target):
            saved = {"options": {name: v for name, v in group.items() if name != "params"}}
            if kernel:
                saved["kernel"] = {"iter": int(kernel.iter), "lr": kernel.get_learning_rate()}
            # The other parameters of a dense group refer to its first.
            groups.update({key: saved if kernel or key == keys[0] else keys[0] for key in keys})
        return {"groups": groups, "warmups": [w._get_warmup_state() for w in self._warmups()]}

    def load(self, value: Any) -> None:
        groups = value["groups"]
        for warmup, reached in zip(self._warmups(), value["warmups"], strict=True):
            if tuple(warmup._get_warmup_state()) != reached:
                warmup.state[warmup._warmup_param] = {"warmup": torch.tensor(reached)}
        for keys, group, kernel in _groups(self.target):
            found = (groups[key] for key in keys if key in groups)
            resolved = (groups[saved] if isinstance(saved, str) else saved for saved in found)
            if saved := next((own for own in resolved if bool(kernel) == ("kernel" in own)), None):
                group.update(saved["options"])
                if kernel:
                    _set_iteration(kernel, saved["kernel"]["iter"])
                    kernel.set_learning_rate(saved["kernel"]["lr"])

    def _warmups(self) -> list[Any]:
        return [part for part in parts(self.target) if isinstance(part, WarmupOptimizer)]


def _groups(optimizer: Any) -> Iterator[tuple[list[str], dict[str, Any], Any]]:
    """Each group with its names and its kernel. Any table may move to another group."""
    names = _keys(optimizer)
    for part in parts(optimizer):
        for group in [] if _inner(part) else part.param_groups:
            keys = sorted(names[id(p)] for p in group["params"] if id(p) in names)
            yield keys, group, kernel_of(part)


def _set_iteration(kernel: Any, steps: int) -> None:
    kernel.iter.fill_(steps)
    # `set_optimizer_step` leaves this copy, from which the kernel goes on counting.
    kernel.iter_cpu.fill_(steps)
