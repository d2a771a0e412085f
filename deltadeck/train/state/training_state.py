"""A user's `state` as a whole: its members, with the companions that some of them need."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from deltadeck.errors import ConfigError
from deltadeck.store.format.nodes import HIDDEN
from deltadeck.train.state.adapters import Member, ModuleMember, members_of


class State:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.members = members_of(state)
        if "torchrec" in sys.modules:
            from deltadeck.train.integrations.torchrec.adapter import adapt

            self.members = adapt(self.members)

    def values(self) -> dict[str, Any]:
        values = {name: member.save() for name, member in self.members.items()}
        for member in self.members.values():
            member.amend(values)
        return values

    def models(self) -> list[nn.Module]:
        return [m.thing for m in self.members.values() if isinstance(m, ModuleMember)]

    def without(self, exclude: Iterable[str]) -> dict[str, Member]:
        """The members but for these and their companions."""
        excluded = {exclude} if isinstance(exclude, str) else set(exclude)
        for name in excluded - self.members.keys():
            if str(name).partition(HIDDEN)[0] not in self.members:  # Not every rank has companions.
                raise ConfigError(f"cannot exclude {name!r}: the state has {list(self.members)}")
        owners = tuple(name + HIDDEN for name in excluded)
        return {
            name: member
            for name, member in self.members.items()
            if name not in excluded and not name.startswith(owners)
        }
