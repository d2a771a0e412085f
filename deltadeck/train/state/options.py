"""An optimizer's options, such as its learning rate: reading, comparing and changing them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from deltadeck.train.state.adapters import Adapter, OptimizerAdapter

Options = dict[str, dict[str, dict[str, Any]]]
"""Values by the optimizer's name in the state, then the group's, then the option's."""

_NOT_COMPARED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
"""These say what is trained or by which implementation, and not how."""


class Difference(NamedTuple):
    optimizer: str
    group: str
    option: str
    program: Any
    stored: Any


def options_of(adapters: Mapping[str, Adapter]) -> Options:
    """The options as they are now. A scheduled learning rate counts by its initial value."""
    return {
        name: {key: group_options(group) for key, group in adapter.groups().items()}
        for name, adapter in adapters.items()
        if isinstance(adapter, OptimizerAdapter)
    }


def differences(program: Options, stored: Options) -> Iterator[Difference]:
    """Only the options that both have are compared."""
    for name, groups in program.items():
        for group, options in groups.items():
            theirs = stored.get(name, {}).get(group, {})
            for option, value in options.items():
                if theirs.get(option, value) != value:
                    yield Difference(name, group, option, value, theirs[option])


def apply(changes: list[Difference], adapters: Mapping[str, Adapter]) -> None:
    """Give restored optimizers the program's values. A schedule keeps its place, at a new scale."""
    for name in {change.optimizer for change in changes}:
        optimizer = adapters[name]
        assert isinstance(optimizer, OptimizerAdapter)
        groups = optimizer.groups()
        for change in changes:
            if change.optimizer == name:
                _change(groups[change.group], change.option, change.program)
        optimizer.options_changed()
        for adapter in adapters.values():
            scheduler = adapter.target
            if isinstance(scheduler, LRScheduler) and scheduler.optimizer is optimizer.target:
                rebase(scheduler)


def rebase(scheduler: Any) -> None:
    """Make a restored scheduler go on from its optimizer's learning rates, which have changed."""
    groups = scheduler.optimizer.param_groups
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs = [_plain(group["initial_lr"]) for group in groups]
    scheduler._last_lr = [_plain(group["lr"]) for group in groups]
    for inner in getattr(scheduler, "_schedulers", ()):
        rebase(inner)


def _change(group: dict[str, Any], option: str, value: Any) -> None:
    if option == "lr" and "initial_lr" in group:
        initial, current = float(group["initial_lr"]), float(group["lr"])
        _change(group, "initial_lr", value)
        value *= current / initial if initial else 1
    if isinstance(group.get(option), torch.Tensor):
        group[option].fill_(value)
    else:
        group[option] = value


def group_options(group: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: _plain(value) for name, value in group.items() if name not in _NOT_COMPARED}
    if "initial_lr" in options:
        options["lr"] = options.pop("initial_lr")
    return {name: value for name, value in options.items() if _is_setting(value)}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return value.item()
    return value


def _is_setting(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_setting, value))
    return value is None or (type(value) in (bool, int, float, str) and value == value)
