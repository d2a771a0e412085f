"""A user's `state` as a whole: its members, with the companions that some of them need."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from deltadeck.errors import ConfigError
from deltadeck.store.format.nodes import HIDDEN
from deltadeck.train.state.adapters import Adapter, ModuleAdapter, adapters_of


class State:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.adapters = adapters_of(state)
        self.restored = False
        if "torchrec" in sys.modules:
            from deltadeck.train.integrations.torchrec.adapter import adapt

            self.adapters = adapt(self.adapters)

    def values(self) -> dict[str, Any]:
        values = {name: adapter.save() for name, adapter in self.adapters.items()}
        for adapter in self.adapters.values():
            adapter.amend(values)
        return values

    def models(self) -> list[nn.Module]:
        return [m.target for m in self.adapters.values() if isinstance(m, ModuleAdapter)]

    def without(self, exclude: Iterable[str]) -> dict[str, Adapter]:
        """The members but for these and their companions."""
        excluded = {exclude} if isinstance(exclude, str) else set(exclude)
        for name in excluded - self.adapters.keys():
            if (
                str(name).partition(HIDDEN)[0] not in self.adapters
            ):  # Not every rank has companions.
                raise ConfigError(f"cannot exclude {name!r}: the state has {list(self.adapters)}")
        owners = tuple(name + HIDDEN for name in excluded)
        return {
            name: adapter
            for name, adapter in self.adapters.items()
            if name not in excluded and not name.startswith(owners)
        }
