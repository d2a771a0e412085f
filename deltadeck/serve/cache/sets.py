"""What the host and GPU caches share: their layout, their policy and their budget.

A row can live in any of the `WAYS` slots of one set. A hit adds the present weight to the slot's
score, and a miss takes the slot with the lowest. The weight doubles as misses pass, so a score is
a count of hits in which old ones have faded. A table that fits its share is held whole.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, Protocol, TypeVar

from deltadeck.mirror.version import Patch, Table, Version

WAYS = 16
WHOLE = -1
"""In place of a number of sets."""
SLOT_BYTES = 12
"""Beside its row: a tag, a score and, on a GPU, a claim."""
MAX_ROWS = (1 << 31) - 1
"""Tags have 32 bits. A longer table is cached whole or not at all."""
MULTIPLIER = 2654435769

FIRST_WEIGHT = 256
HALF_LIFE = 4
"""In misses for each slot."""
MOST_HITS = 16
"""A score stops here, so that a row that has gone cold soon leaves, and a hot one is only read."""
EPOCH = 16
"""After this many half-lives, scores and weight are scaled back."""


def set_of(row: Any, sets: Any) -> Any:
    """Fibonacci hashing, which spreads a run of rows evenly. For integers, arrays and tensors."""
    return (row * MULTIPLIER & 0xFFFFFFFF) * sets >> 32


def weight_at(misses: int, sets: int) -> int:
    return int(FIRST_WEIGHT * 2.0 ** (misses / (HALF_LIFE * WAYS * sets)))


def divide(budget: int, tables: dict[str, Table]) -> dict[str, int]:
    """The sets of each table. Shares are equal, and what a small table leaves goes to the rest."""
    plan = {}
    cached = sorted((t for t in tables.values() if t.has_rows), key=lambda t: t.matrix.size)
    for number, table in enumerate(cached):
        share = budget // (len(cached) - number)
        rows, width = table.matrix.shape
        if rows * width <= share:
            plan[table.name], budget = WHOLE, budget - rows * width
            continue
        sets = share // (WAYS * (width + SLOT_BYTES)) if rows <= MAX_ROWS else 0
        # Rounded, so that a small tensor that grows does not empty every other table's cache.
        coarse = max(sets.bit_length() - 7, 0)
        plan[table.name], budget = sets >> coarse << coarse, budget - share
    return plan


class Cache(Protocol):
    table: Table
    sets: int

    def update(self, patch: Patch) -> None:
        """Replace those of these rows that it holds."""


class Tier(Protocol):
    """Moves to a new checkpoint in two steps, of which only the second holds up lookups."""

    def prepare(self, version: Version) -> None: ...

    def switch(self, version: Version) -> None: ...


AnyCache = TypeVar("AnyCache", bound=Cache)


class Caches(Generic[AnyCache]):
    """A cache for each table, within one budget."""

    def __init__(
        self,
        budget: int,
        make: Callable[[Table, int], AnyCache],
        exclusive: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._budget, self._make, self._exclusive = budget, make, exclusive
        self.of: dict[str, AnyCache] = {}
        self._next: dict[str, AnyCache] = {}

    def prepare(self, version: Version) -> None:
        plan, self._next = divide(self._budget, version.tables), {}
        for name in self.of:
            table, sets = self.of[name].table, self.of[name].sets
            if table is version.tables.get(name) and sets == plan[name]:
                self._next[name] = self.of[name]
            else:
                with self._exclusive():  # Its memory goes before its successor's comes.
                    self.of[name] = self._make(table, 0)
        for name in plan.keys() - self._next.keys():
            self._next[name] = self._make(version.tables[name], plan[name])

    def switch(self, version: Version) -> None:
        self.of, self._next = self._next, {}
        for name in version.patches.keys() & self.of.keys():
            self.of[name].update(version.patches[name])
