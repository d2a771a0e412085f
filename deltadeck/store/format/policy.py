"""What a user asks to retain. It is stored with the run, so that every merge obeys it."""

import msgspec

from deltadeck.errors import ConfigError
from deltadeck.units import parse_duration


class Retention(msgspec.Struct, frozen=True, kw_only=True):
    """Which periodic checkpoints to retain, beside kept saves, which always stay.

    The newest `keep_last` stay, and one in each `keep_every` for `keep_for`. `keep_every` alone
    means for ever, and `keep_for` alone means every checkpoint. With neither, one an hour stays
    for a day and one a day for a week. Ages count back from the newest checkpoint.
    """

    keep_last: int = 5
    keep_every: str | None = None
    keep_for: str | None = None

    def __post_init__(self) -> None:
        if type(self.keep_last) is not int or self.keep_last < 1:
            raise ConfigError(f"keep_last is {self.keep_last!r}; write a whole number, 1 or more")
        self.tiers()

    def tiers(self) -> tuple[tuple[float, float], ...]:
        """Pairs of seconds: one checkpoint in each such period, up to such an age."""
        every, age = self.keep_every, self.keep_for
        if every is None and age is None:
            return (3600, 86400), (86400, 7 * 86400)
        period = 0.0 if every is None else parse_duration(every, "keep_every")
        return ((period, float("inf") if age is None else parse_duration(age, "keep_for")),)
