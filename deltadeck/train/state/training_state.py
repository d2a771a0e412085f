"""A user's `state` as a whole: its members, with the companions that some of them need."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from deltadeck.errors import ConfigError
from deltadeck.store.format.nodes import HIDDEN, RNG, is_users
from deltadeck.train.state.adapters import (
    Adapter,
    ModuleAdapter,
    OptimizerAdapter,
    RngAdapter,
    TensorAdapter,
    adapters_of,
)
from deltadeck.train.state.options import Options, options_of
from deltadeck.train.state.parameter_names import PARAMETERS, Names, ParameterNames
from deltadeck.train.state.run_memory import RUN, RunMemory

_began: WeakKeyDictionary[Any, dict[str, dict[str, Any]]] = WeakKeyDictionary()
"""The options that each optimizer had when a Checkpointer of this process first used it."""


class State:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.adapters = adapters_of(state)
        self.torchrec = False
        """Whether any member is one of TorchRec's."""
        if "torchrec" in sys.modules:
            from deltadeck.train.integrations.torchrec.adapter import adapt

            plain, self.adapters = self.adapters, adapt(self.adapters)
            self.torchrec = any(self.adapters[n] is not plain[n] for n in plain if n != RNG)
        generators = self.adapters[RNG]
        assert isinstance(generators, RngAdapter)
        self.gpus = generators.gpus = _Gpus(list(self.adapters.values()))
        self._names = ParameterNames(self.adapters)
        self._used = False
        self._program: Options = {}
        self.memory = RunMemory(self.program_options())
        self.torn: set[str] = set()
        """The members that a restore began to overwrite, and that none has completed since."""
        self.restored = False
        """Whether a restore has succeeded."""

    def values(self) -> dict[str, Any]:
        values = {name: adapter.save() for name, adapter in self.adapters.items()}
        for adapter in self.adapters.values():
            adapter.amend(values)
        for name, names in self.parameter_names().items():
            values[name + PARAMETERS] = names
        values[RUN] = self.memory.value
        self.mark_used()
        return values

    def program_options(self, as_they_are: bool = False) -> Options:
        """The optimizer options that the program set, before any restore or training.

        An optimizer that an earlier Checkpointer has used keeps those that it began with there,
        unless `as_they_are`.
        """
        if not self._used:
            self._program = options_of(self.adapters)
            for name in () if as_they_are else self._program:
                self._program[name] = _began.get(self.adapters[name].target, self._program[name])
        return self._program

    def mark_used(self) -> None:
        """Note that from now on the optimizers' options may differ from the program's."""
        if not self._used:
            self._used = True
            _began.update({self.adapters[name].target: own for name, own in self._program.items()})

    def parameter_names(self) -> dict[str, Names]:
        """For each optimizer, the table that each entry of its state belongs to."""
        return {
            name: self._names.of(name, adapter)
            for name, adapter in self.adapters.items()
            if isinstance(adapter, OptimizerAdapter)
        }

    def models(self) -> list[nn.Module]:
        return [m.target for m in self.adapters.values() if isinstance(m, ModuleAdapter)]

    def without(self, exclude: Iterable[str]) -> dict[str, Adapter]:
        """The members but for these and their companions."""
        excluded = {exclude} if isinstance(exclude, str) else set(exclude)
        for name in excluded - self.adapters.keys():
            # A companion may exist on other ranks only.
            if str(name).partition(HIDDEN)[0] not in self.adapters:
                members = [*filter(is_users, self.adapters), RNG]
                raise ConfigError(f"cannot exclude {name!r}: the state has {members}")
        owners = tuple(name + HIDDEN for name in excluded)
        return {
            name: adapter
            for name, adapter in self.adapters.items()
            if name not in excluded and not name.startswith(owners)
        }


class _Gpus:
    """Gives the GPUs that hold a state. It looks at every tensor only if the first has moved."""

    def __init__(self, adapters: list[Adapter]) -> None:
        self._adapters = adapters
        self._found: list[torch.device] = []

    def __call__(self) -> list[torch.device]:
        first = next(self._devices(), None) if torch.cuda.is_initialized() else None
        if self._found[:1] != [first]:
            self._found = list(dict.fromkeys(self._devices())) if first else []
        return self._found

    def _devices(self) -> Iterator[torch.device]:
        for adapter in self._adapters:
            tensors: Iterable[torch.Tensor] = ()
            if isinstance(adapter, ModuleAdapter):
                tensors = chain(adapter.target.parameters(), adapter.target.buffers())
            elif isinstance(adapter, TensorAdapter):
                tensors = [adapter.target]
            yield from (tensor.device for tensor in tensors if tensor.device.type == "cuda")
