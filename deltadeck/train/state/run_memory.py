"""What a run remembers of the programs that wrote it. Every checkpoint stores this."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from deltadeck.errors import Damaged
from deltadeck.store.format.nodes import HIDDEN
from deltadeck.train.state.options import Options
from deltadeck.train.state.tree import Scattered

RUN = HIDDEN + "run"


@dataclass(frozen=True)
class RunMemory:
    options: Options = field(default_factory=dict)
    """The optimizer options that the run's program began with."""
    excluded: dict[str, str] = field(default_factory=dict)
    """The members that a restore has left out, each with its adapter's `kind()` at that time."""

    @classmethod
    def of(cls, value: Any) -> "RunMemory":
        try:
            return msgspec.convert(value, cls)
        except msgspec.ValidationError as error:
            raise Damaged(f"the checkpoint holds an impossible {RUN}: {error}") from error

    @cached_property
    def value(self) -> dict[str, Any]:
        """A rank knows the options of only those fused optimizers that it runs."""
        options = Scattered({name: Scattered(groups) for name, groups in self.options.items()})
        return {"options": options, "excluded": dict(sorted(self.excluded.items()))}
