"""Small types of Python's library and of torch, as the plain parts that they are made from."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cache
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, available_timezones

import torch

from deltadeck.errors import StateError

_known_zones = cache(available_timezones)


def _time_parts(value: time | datetime) -> tuple[Any, ...]:
    return value.fold, value.hour, value.minute, value.second, value.microsecond, value.tzinfo


def _zone_parts(zone: ZoneInfo) -> tuple[str]:
    if zone.key is None:
        raise StateError(
            "a time zone that was read from a file has no name, so it cannot be stored"
        )
    return (zone.key,)


def _zone(key: str) -> ZoneInfo:
    # Checked first, so that a checkpoint cannot choose a file to open or a package to import.
    if key not in _known_zones():
        raise StateError(f"the checkpoint holds the time zone {key!r:.80}; install tzdata")
    return ZoneInfo(key)


def _dtype(name: str) -> torch.dtype:
    return {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}[f"torch.{name}"]


def _namespace(kind: type) -> Callable[[dict[str, Any]], Any]:
    def make(attributes: dict[str, Any]) -> Any:
        value = kind()
        vars(value).update(dict.copy(attributes))
        return value

    return make


PARTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    int: lambda value: (hex(value),),
    complex: lambda value: (value.real, value.imag),
    bytearray: lambda value: (bytes(value),),
    range: lambda value: (value.start, value.stop, value.step),
    deque: lambda value: (list(value), value.maxlen),
    date: lambda value: (value.year, value.month, value.day),
    time: _time_parts,
    datetime: lambda value: (value.year, value.month, value.day, *_time_parts(value)),
    timedelta: lambda value: (value.days, value.seconds, value.microseconds),
    timezone: lambda value: value.__getinitargs__(),
    ZoneInfo: _zone_parts,
    Namespace: lambda value: (vars(value),),
    SimpleNamespace: lambda value: (vars(value),),
    **dict.fromkeys((PosixPath, Decimal, UUID, torch.device), lambda value: (str(value),)),
    torch.dtype: lambda value: (str(value).removeprefix("torch."),),
}

MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (complex, range, date, timedelta, timezone)},
    **{kind.__name__: kind for kind in (PosixPath, UUID, torch.device)},
    **{kind.__name__: _namespace(kind) for kind in (Namespace, SimpleNamespace)},
    "int": lambda text: int(text, 16),
    "bytearray": lambda data: bytearray(memoryview(data)),
    # `list.copy` takes only a list: a crafted range could ask for any amount of memory.
    "deque": lambda items, limit: deque(list.copy(items), limit),
    "time": lambda fold, *parts: time(*parts, fold=fold),
    "datetime": lambda year, month, day, fold, *parts: datetime(
        year, month, day, *parts, fold=fold
    ),
    "ZoneInfo": _zone,
    "Decimal": lambda text: Decimal(str.__str__(text)),
    "dtype": _dtype,
}
