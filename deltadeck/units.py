"""Durations, sizes, checkpoint intervals and metrics, as users write them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import SupportsFloat

from deltadeck.errors import ConfigError

_NUMBER = r"\d+(?:\.\d+)?"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_TERM = rf"({_NUMBER})\s*({'|'.join(_SECONDS)})\s*"
_POWERS = "kmgtp"


def parse_duration(value: str | timedelta, name: str) -> float:
    """Seconds in a duration such as `30s` or `1h30m`. `name` is for the error."""
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value.total_seconds()
    text = str(value).strip().lower()
    if not re.fullmatch(f"(?:{_TERM})+", text):
        raise ConfigError(f'{name} is {value!r}; write a duration with a unit, as "30s" or "1h30m"')
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_TERM, text))


def parse_size(value: str | int, name: str) -> int:
    """Bytes in a Kubernetes quantity such as `512Mi` or `4G`. `name` is for the error."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([{_POWERS}])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ConfigError(f'{name} is {value!r}; write a size, as "512Mi" or "4Gi"')
    number, power, binary = match.groups()
    scale = (1024 if binary else 1000) ** (_POWERS.index(power) + 1) if power else 1
    return int(float(number) * scale)


def format_size(size: float) -> str:
    """A size for people to read, such as `1.5 GiB`."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_POWERS))
    if power == 0:
        return f"{size:.0f} B"
    return f"{size / 1024**power:.1f} {_POWERS[power - 1].upper()}iB"


def parse_metrics(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    """Metrics as plain floats. A value may be any real number, or a tensor that holds one."""
    if not isinstance(metrics, Mapping | None):
        raise ConfigError(f'metrics is {metrics!r}; map names to numbers, as {{"auc": 0.8}}')
    numbers = {}
    for name, value in (metrics or {}).items():
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a metric's name is {name!r}; give a string")
        try:
            if isinstance(value, str | bytes):
                raise TypeError("it is text")
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise ConfigError(f"the metric {name!r} is not one real number: {error}") from error
    return numbers


@dataclass(frozen=True)
class Interval:
    """How often to checkpoint: exactly one of the two is set."""

    steps: int | None = None
    seconds: float | None = None


def parse_interval(value: int | str | timedelta) -> Interval:
    """The meaning of `every`: a whole number of steps, or a duration with a unit."""
    if re.fullmatch(r"\d+", str(value).strip()):
        interval = Interval(steps=int(str(value)))
    elif isinstance(value, str | timedelta):
        interval = Interval(seconds=parse_duration(value, "every"))
    else:
        interval = Interval()
    if not (interval.steps or interval.seconds):
        raise ConfigError(
            f'every is {value!r}; write a number of steps, as 100, or a duration, as "30s"'
        )
    return interval
