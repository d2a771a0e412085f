"""One table's cache in host memory, in front of its file. Threads and processes share it."""

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from deltadeck.mirror import files
from deltadeck.mirror.version import Ids, LocalTable, RowPatch
from deltadeck.serve.cache import host_kernels
from deltadeck.serve.cache.host_kernels import SET_BYTES, WAYS
from deltadeck.serve.cache.memory import Memory, address
from deltadeck.serve.cache.sets import FIRST_WEIGHT, WHOLE
from deltadeck.store.io.sinks import Matrix

_PREFILL_ROWS = 1 << 20


def set_bytes(width: int) -> int:
    return WAYS * width + SET_BYTES


def distinct(ids: Ids) -> tuple[Ids, Ids]:
    """Each id once, and where each of `ids` is among those."""
    unique, inverse = np.empty_like(ids), np.empty_like(ids)
    return unique[: host_kernels.distinct(ids, unique, inverse)], inverse


class HostCache:
    def __init__(self, memory: Memory, table: LocalTable, sets: int, first_rows: Ids) -> None:
        """Its sets begin with `first_rows`, or else with the table's first rows."""
        self.table, self.sets = table, sets
        rows, width = table.matrix.shape
        self._data = memory.zeros((table.capacity if sets == WHOLE else sets * WAYS) * width)
        self._lines = memory.zeros(max(sets, 0) * SET_BYTES)
        self._clock = memory.zeros(16).view(np.int64)
        self._clock[0] = FIRST_WEIGHT
        if sets == WHOLE:
            self._data[: table.matrix.size] = table.matrix.reshape(-1)
        elif sets and len(first_rows):
            host_kernels.prefill(self.fields(), np.sort(first_rows))
        else:
            for start in range(0, count := min(rows, sets * WAYS), _PREFILL_ROWS):
                ids = np.arange(start, min(start + _PREFILL_ROWS, count))
                host_kernels.prefill(self.fields(), ids)

    @property
    def whole(self) -> NDArray[np.uint8] | None:
        """The memory of a cache that holds its whole table, row after row."""
        return self._data if self.sets == WHOLE else None

    def fields(self) -> Ids:
        """The cache as the kernels take it, with the addresses of this process."""
        arrays: tuple[Any, ...] = self.table.matrix, self._data, self._lines, self._clock
        return np.array([*self.table.matrix.shape, self.sets, *map(address, arrays)], np.int64)

    def expect_lookups(self) -> None:
        if self.sets != WHOLE:
            files.expect_random_reads(self.table.matrix)

    def held_rows(self) -> Ids:
        tags = self._lines.view(np.uint32).reshape(-1, SET_BYTES // 4)[:, :WAYS].astype(np.int64)
        return tags[tags > 0] - 1

    def grown(self, table: LocalTable) -> Self:
        if self.sets == WHOLE:
            tail = slice(self.table.matrix.size, table.matrix.size)
            self._data[tail] = table.room[tail]
        cache = copy.copy(self)
        cache.table = table
        return cache

    def insert(self, ids: Ids, rows: Matrix) -> None:
        host_kernels.insert(self.fields(), ids, rows)

    def update(self, patch: RowPatch) -> None:
        host_kernels.update(self.fields(), *patch)
