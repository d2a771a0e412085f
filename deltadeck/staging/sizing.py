"""How large an arena is outside a pod: at first, and as the deltas grow and shrink."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from deltadeck import settings
from deltadeck.errors import StagingError
from deltadeck.staging.arena import whole_pages
from deltadeck.units import format_size, parse_size

_MIB = 1 << 20
_SHARE = 4
"""A machine's arenas together take at most one part in this many of what is free."""
_SMALL_DELTAS = 8
"""How many deltas in a row must leave half of a grown arena unused before it is given back."""


class ArenaSize(NamedTuple):
    initial: int
    largest: int
    """The address space to set aside. Only what is in use takes memory."""


def arena_size(state_bytes: int) -> ArenaSize:
    """At first, room for a small model with its optimizer state, or an eighth of a large one."""
    free = free_memory()
    if text := os.environ.get(settings.ARENA):
        size = parse_size(text, settings.ARENA)
        if size > free:
            raise StagingError(
                f"too little shared memory: {settings.ARENA} asks for {format_size(size)}, and"
                f" {format_size(free)} is free"
            )
        return ArenaSize(size, size)
    wanted = max(min(4 * state_bytes, 256 * _MIB), state_bytes // 8)
    initial = max(min(wanted, _own_share(free)), 64 * _MIB)
    return ArenaSize(initial, max(initial, _own_share(psutil.virtual_memory().total)))


def room_for(delta: int) -> int:
    """The capacity that holds a delta, its commit, and a next delta that is a little larger."""
    return whole_pages(delta + delta // 16 + _MIB)


class Growth:
    """Decides a lane's capacity from the sizes of its deltas."""

    def __init__(self, least: int, most: int) -> None:
        self._least, self._most = least, most
        self._recent: deque[int] = deque(maxlen=_SMALL_DELTAS)

    def capacity_for(self, delta: int, capacity: int) -> int:
        self._recent.append(room_for(delta))
        if delta + _MIB > capacity:
            allowed = min(whole_pages(_own_share(free_memory() + capacity)), self._most)
            # What is free wavers, and every resize pins the memory for a GPU again.
            worthwhile = allowed >= min(room_for(delta), capacity + capacity // 8)
            return max(min(room_for(delta), allowed), capacity) if worthwhile else capacity
        if len(self._recent) == _SMALL_DELTAS and 2 * max(self._recent) <= capacity:
            return max(*self._recent, self._least)
        return capacity


def free_memory(root: Path = Path("/")) -> int:
    """What this process may still allocate: the least that the machine and its cgroups allow."""
    return min([psutil.virtual_memory().available, *_cgroup_headrooms(root)])


def _own_share(memory: int) -> int:
    return memory // _SHARE // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            # A container sees only some levels, and a level with no limit says "max".
            with suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = (int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                yield max(left + sum(cached), 0)
