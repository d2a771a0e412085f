"""What a user asks to retain. It is stored with the run, so that every merge obeys it."""

import math
from collections.abc import Iterable

import msgspec

from deltadeck.errors import ConfigError
from deltadeck.store.format.records import Checkpoint
from deltadeck.units import parse_duration


class Retention(msgspec.Struct, frozen=True, kw_only=True):
    """Which periodic checkpoints to retain, beside kept saves, which always stay.

    The newest `keep_last` stay, and one in each `keep_every` for `keep_for`. `keep_every` alone
    means for ever, and `keep_for` alone means every checkpoint. With neither, one an hour stays
    for a day and one a day for a week. Ages count back from the newest checkpoint.

    So do the `keep_best` whose metric `by` is the largest, or with `mode="min"` the smallest.
    """

    keep_last: int = 5
    keep_every: str | None = None
    keep_for: str | None = None
    keep_best: int = 0
    by: str | None = None
    mode: str = "max"

    def __post_init__(self) -> None:
        if type(self.keep_last) is not int or self.keep_last < 1:
            raise ConfigError(f"keep_last is {self.keep_last!r}; write a whole number, 1 or more")
        if type(self.keep_best) is not int or self.keep_best < 0:
            raise ConfigError(f"keep_best is {self.keep_best!r}; write a whole number, 1 or more")
        if bool(self.keep_best) != bool(self.by) or not isinstance(self.by, str | None):
            raise ConfigError(
                f"keep_best is {self.keep_best} and by is {self.by!r}; give both, as in"
                ' keep_best=3, by="auc"'
            )
        if self.mode not in ("max", "min"):
            raise ConfigError(f'mode is {self.mode!r}; write "max" or "min"')
        self.tiers()

    def ranked(self, checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Those with a finite value of the metric: the best first, and of equals the oldest."""
        by, sign = self.by or "", -1 if self.mode == "max" else 1
        scored = (c for c in checkpoints if self.by and math.isfinite(c.metrics.get(by, math.nan)))
        return sorted(scored, key=lambda c: (sign * c.metrics[by], c.point))

    def tiers(self) -> tuple[tuple[float, float], ...]:
        """Pairs of seconds: one checkpoint in each such period, up to such an age."""
        every, age = self.keep_every, self.keep_for
        if every is None and age is None:
            return (3600, 86400), (86400, 7 * 86400)
        period = 0.0 if every is None else parse_duration(every, "keep_every")
        return ((period, float("inf") if age is None else parse_duration(age, "keep_for")),)
