"""What the host and GPU caches share: their layout, their policy and their budget.

A row can live in any of the `WAYS` slots of one set. A hit adds the present weight to the slot's
score, and a miss takes the slot with the lowest. The weight doubles as misses pass, so a score is
a count of hits in which old ones have faded. A table that fits its share is held whole.
"""

from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np

from deltadeck.mirror.version import Ids, LocalTable, RowPatch

WAYS = 16
"""In the host cache, the last of a set's tags is its stamp, which leaves 15 slots."""
WHOLE = -1
"""Stands in place of a number of sets for a table that is held whole."""
SLOT_BYTES = 12
"""The most that a slot takes beside its row: a tag, a score and, on a GPU, a claim."""
MAX_ROWS = (1 << 31) - 1
"""Tags have 32 bits. A longer table is cached whole or not at all."""
MULTIPLIER = 2654435769

FIRST_WEIGHT = 256
HALF_LIFE = 4
"""The weight doubles after this many misses for each slot."""
MOST_HITS = 16
"""A score stops here, so that a row that has gone cold soon leaves, and a hot one is only read."""
EPOCH = 16
"""After this many half-lives, scores and weight are scaled back."""


def set_of(row: Any, sets: Any) -> Any:
    """Fibonacci hashing, which spreads a run of rows evenly. For integers, arrays and tensors."""
    return (row * MULTIPLIER & 0xFFFFFFFF) * sets >> 32


def weight_at(misses: int, sets: int) -> int:
    return int(FIRST_WEIGHT * 2.0 ** (misses / (HALF_LIFE * WAYS * sets)))


def divide(
    budget: int, tables: dict[str, LocalTable], set_bytes: Callable[[int], int]
) -> dict[str, int]:
    """The sets of each table. Shares are equal, and what a small table leaves goes to the rest.

    `set_bytes` gives the size of a set from the width of a row.
    """
    plan = {}
    cached = sorted((t for t in tables.values() if t.has_rows), key=lambda t: len(t.room))
    for number, table in enumerate(cached):
        share = budget // (len(cached) - number)
        if len(table.room) <= share:
            plan[table.name], budget = WHOLE, budget - len(table.room)
            continue
        rows, width = table.matrix.shape
        sets = share // set_bytes(width) if rows <= MAX_ROWS else 0
        # Rounded, so that a small tensor that grows does not resize every other table's cache.
        coarse = max(sets.bit_length() - 7, 0)
        plan[table.name], budget = sets >> coarse << coarse, budget - share
    return plan


class Cache(Protocol):
    table: LocalTable
    sets: int

    def held_rows(self) -> Ids:
        """The rows that its sets hold."""

    def grown(self, table: LocalTable) -> Self:
        """A cache in the same memory, for its table with more rows."""

    def update(self, patch: RowPatch) -> None:
        """Replace those of these rows that it holds."""


NO_ROWS: Ids = np.empty(0, np.int64)


class Caches[AnyCache: Cache]:
    """A cache for each table, within one budget. They move to the next version in two steps."""

    def __init__(
        self, make: Callable[[LocalTable, int, Ids], AnyCache], set_bytes: Callable[[int], int]
    ) -> None:
        """`make` is given a table, a number of sets, and the rows that the cache begins with."""
        self._make, self._set_bytes = make, set_bytes
        self.of: dict[str, AnyCache] = {}
        self._plan: dict[str, int] = {}
        self._carried: dict[str, Ids] = {}

    def empty(self, table: LocalTable) -> AnyCache:
        return self._make(table, 0, NO_ROWS)

    def release(self, tables: dict[str, LocalTable], budget: int, uncached: set[str]) -> bool:
        """Empty each cache that cannot serve the next tables. True if there was one.

        Once no lookup uses them, their memory is free for their successors.
        """
        cached = {name: table for name, table in tables.items() if name not in uncached}
        self._plan = {name: 0 for name in uncached if tables[name].has_rows}
        self._plan, self._carried = self._plan | divide(budget, cached, self._set_bytes), {}
        unfit = {n: c for n, c in self.of.items() if c.sets and not self._fits(c, tables.get(n))}
        for name, cache in unfit.items():
            if name in tables and tables[name].identity == cache.table.identity:
                self._carried[name] = cache.held_rows()
        self.of = self.of | {name: self.empty(cache.table) for name, cache in unfit.items()}
        return bool(unfit)

    def prepare(self, tables: dict[str, LocalTable]) -> dict[str, AnyCache]:
        """The caches for the tables that `release` was given. Their patches are not yet applied."""
        caches = {}
        for name, sets in self._plan.items():
            cache, table = self.of.get(name), tables[name]
            if cache and self._fits(cache, table):
                caches[name] = cache if cache.table is table else cache.grown(table)
            else:
                caches[name] = self._make(table, sets, self._carried.pop(name, NO_ROWS))
        return caches

    def _fits(self, cache: AnyCache, table: LocalTable | None) -> bool:
        return (
            table is not None
            and (table.identity, self._plan.get(table.name)) == (cache.table.identity, cache.sets)
            and len(table.matrix) >= len(cache.table.matrix)
            and (cache.sets != WHOLE or table.capacity == cache.table.capacity)
        )
