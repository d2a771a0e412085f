"""One table's cache in host memory, in front of its file."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltadeck.fingerprint import parallel
from deltadeck.mirror import disk
from deltadeck.mirror.version import Ids, Patch, Table
from deltadeck.serve.cache import kernels
from deltadeck.serve.cache.sets import FIRST_WEIGHT, WAYS, WHOLE
from deltadeck.store.io.sinks import Matrix

Fates = NDArray[np.uint8]
_THREAD_BYTES = 512 << 10
"""Less work than this does not repay waking a thread."""


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def distinct(ids: Ids) -> tuple[Ids, Ids]:
    """Each id once, and where each of `ids` is among those."""
    unique, inverse = np.empty_like(ids), np.empty_like(ids)
    return unique[: kernels.distinct(ids, unique, inverse)], inverse


class HostCache:
    """Not thread-safe."""

    def __init__(self, table: Table, sets: int) -> None:
        self.table, self.sets = table, sets
        rows, self.width = table.matrix.shape
        slots = max(sets, 0) * WAYS
        data = _aligned((rows if sets == WHOLE else slots) * self.width)
        self._memory = table.matrix, data, _aligned(4 * slots), _aligned(4 * slots)
        addresses = (array.ctypes.data for array in self._memory)
        self._fields = np.zeros(kernels.FIELDS, np.int64)
        self._fields[: kernels.MISSES] = rows, self.width, sets, *addresses, FIRST_WEIGHT
        self._patch: Patch | None = None
        self.row_shape, self.dtype = table.shape[1:], table.array_dtype
        self.few = _THREAD_BYTES // self.width
        """Up to this many ids are not worth a second thread."""
        self.serve: Callable[[int, int, int], Any] = partial(kernels.serve, self._fields)
        """Given the address of some ids, their count, and the address for their rows."""
        if sets == WHOLE:
            data[:] = table.matrix.reshape(-1)
        else:
            kernels.prefill(self._fields)
            disk.expect_lookups(table)

    def gather(
        self, ids: Ids, out: Matrix, fates: Fates, deep: bool, threads: int = 1
    ) -> Sequence[int]:
        """Copy the cached rows, and with `deep` the others too. Counts misses, and ids outside."""
        fields, target = self._fields, out.ctypes.data
        if threads == 1 or len(ids) <= self.few:
            counts: Sequence[int] = kernels.gather(fields, ids, target, fates, deep, 0)
            return counts
        arguments = fields.ctypes.data, ids.ctypes.data, len(ids), target, fates.ctypes.data, deep
        call = np.array((*arguments, 0, 0, 0), np.int64)
        parallel.run(kernels.gather_together, call.ctypes.data, threads)
        return int(call[kernels.MISSED]), int(call[kernels.BEYOND])

    def admit(self, ids: Ids, fates: Fates) -> None:
        """Cache the rows that `gather` missed."""
        kernels.admit(self._fields, ids, fates, 0)

    def insert(self, ids: Ids, rows: Matrix) -> None:
        missed = np.full(len(ids), kernels.MISS, np.uint8)
        kernels.admit(self._fields, ids, missed, rows.ctypes.data)

    def update(self, patch: Patch) -> None:
        """Until `settled`, a miss of one of these rows is read from the patch."""
        self._patch = patch
        self._fields[kernels.PATCH_COUNT :] = len(patch.ids), *(a.ctypes.data for a in patch)
        kernels.update(self._fields, *patch)

    def settled(self) -> None:
        self._fields[kernels.PATCH_COUNT] = 0
        self._patch = None
