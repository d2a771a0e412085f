"""A view is all that lookups need of one checkpoint. Nothing that it reads changes under it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltadeck.mirror.version import Ids, LocalTable, RowPatch
from deltadeck.serve.cache import host_kernels, kernels, lookups
from deltadeck.serve.cache.host import HostCache
from deltadeck.serve.cache.index import Index, KeyIndex
from deltadeck.serve.cache.intrinsics import POOLED_DTYPES
from deltadeck.serve.cache.lookups import Bags
from deltadeck.serve.cache.memory import address
from deltadeck.serve.cache.sets import NO_ROWS
from deltadeck.serve.cache.shared import SharedTable
from deltadeck.store.format.records import Checkpoint
from deltadeck.store.io.sinks import Matrix

Fates = NDArray[np.uint8]
TIERS = "gpu", "host", "shared", "disk", "default"
_THREAD_BYTES = 128 << 10
NO_WEIGHTS = np.empty(0, np.uint8)


class Answered:
    """How many ids of a table each tier has answered. The tiers' names are its attributes."""

    def __init__(self, counters: NDArray[np.int64]) -> None:
        self.counters = counters

    def __getattr__(self, tier: str) -> int:
        if tier not in TIERS:
            raise AttributeError(tier)
        return int(self.counters[TIERS.index(tier)])

    def __repr__(self) -> str:
        return f"Answered({', '.join(f'{tier}={getattr(self, tier)}' for tier in TIERS)})"


@dataclass(eq=False)
class TableView:
    """One table of a view."""

    cache: HostCache
    default_row: NDArray[np.uint8]
    answered: Answered | None
    """With None, its lookups are not counted."""
    patch: tuple[Index, RowPatch] | None = None
    """The rows that the cache and the file may still lack, and an index of them."""
    keys: KeyIndex | None = None
    keys_on_disk: bool = False
    shared: SharedTable | None = None

    def __post_init__(self) -> None:
        self.table = table = self.cache.table
        self.width, self.row_shape = table.matrix.shape[1], table.shape[1:]
        self.dtype, self.can_pool = table.array_dtype, table.dtype in POOLED_DTYPES
        self.few = _THREAD_BYTES // self.width
        """Up to this many ids are not worth a second thread."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process finds its own addresses."""
        return TableView, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    @cached_property
    def by_row(self) -> "TableView":
        """The same table, looked up by row number."""
        arguments = self.cache, self.default_row, self.answered, self.patch
        return TableView(*arguments, shared=self.shared)

    @cached_property
    def uncounted(self) -> "TableView":
        """The same table by row number, for lookups that the server makes itself."""
        arguments = self.cache, self.default_row, None, self.patch
        return TableView(*arguments, shared=self.shared)

    @cached_property
    def fields(self) -> Ids:
        """The table as the kernels take it."""
        fields, dtype = np.zeros(kernels.FIELDS, np.int64), self.table.dtype
        fields[: host_kernels.CACHE_FIELDS] = self.cache.fields()
        fields[kernels.KIND] = POOLED_DTYPES.index(dtype) if dtype in POOLED_DTYPES else -1
        fields[kernels.DEFAULT] = address(self.default_row)
        fields[kernels.COUNTERS] = address(self.answered.counters) if self.answered else 0
        fields[kernels.PATCH_ROWS] = address(self.patch[1].rows) if self.patch else 0
        for start, index in (
            (kernels.PATCH, self.patch[0] if self.patch else None),
            (kernels.KEYS, self.keys.main if self.keys else None),
            (kernels.NEW_KEYS, self.keys.changes if self.keys else None),
        ):
            fields[start : start + 2] = index.fields()[:2] if index else 0
        return fields

    @cached_property
    def address(self) -> int:
        """Of its `fields`."""
        return address(self.fields)

    def count(self, tier: str, count: int) -> None:
        if count and self.answered:
            host_kernels.count(self.fields.item(kernels.COUNTERS) + 8 * TIERS.index(tier), count)

    def rows_of(self, ids: Ids) -> Ids:
        """A copy of some flat ids as row numbers. An unknown raw id gets -1."""
        rows = np.empty_like(ids)
        kernels.translate(self.fields, ids, rows)
        return rows

    def lookup(
        self, ids: Ids, out: Matrix, fates: Fates, on_miss: int, bags: Bags | None, threads: int
    ) -> int:
        """Run `kernels.lookup` on some flat ids."""
        return self._run(self.fields, ids, out, fates, on_miss, bags, threads)

    def pool(self, rows: Matrix, out: Matrix, bags: Bags) -> None:
        """Pool rows of this table that have been gathered."""
        fields, fates = self.uncounted.fields.copy(), np.empty(len(rows), np.uint8)
        fields[[host_kernels.ROWS, host_kernels.SETS, kernels.PATCH]] = len(rows), 0, 0
        fields[host_kernels.DISK] = address(rows)
        self._run(fields, np.arange(len(rows)), out, fates, kernels.READ, bags, 1)

    def _run(
        self,
        fields: Ids,
        ids: Ids,
        out: Matrix,
        fates: Fates,
        on_miss: int,
        bags: Bags | None,
        threads: int,
    ) -> int:
        pooling, offsets, weights = kernels.UNPOOLED, NO_ROWS, NO_WEIGHTS
        if bags:
            if not self.can_pool:
                raise lookups.cannot_pool(self.table)
            pooling, offsets = bags.pooling, bags.offsets
            if bags.weights is not None:
                kind = np.float64 if self.table.dtype == "float64" else np.float32
                weights = np.require(bags.weights, kind, ("C", "A", "W")).reshape(-1).view(np.uint8)
        result: int
        if threads == 1:
            result = kernels.lookup(fields, ids, out, fates, on_miss, pooling, offsets, weights, 0)
        else:
            words = address(fields), address(ids), len(ids), address(out), len(out), address(fates)
            bagging = pooling, address(offsets), len(offsets), address(weights), len(weights)
            result = kernels.lookup_shared(threads, *words, on_miss, *bagging)
        if result < kernels.BAD_OFFSETS // 2:
            raise lookups.bad_offsets(self.table.name, len(ids))
        return result


@dataclass(eq=False)
class View:
    checkpoint: Checkpoint
    tables: dict[str, LocalTable]
    patches: dict[str, RowPatch]
    of: dict[str, TableView]
    """The tables that have rows to look up."""
    gpu: dict[str, Any] = field(default_factory=dict)
    """Their caches on a GPU, if there is one."""
    direct: dict[str, Any] = field(default_factory=dict)
    """Those of them that a GPU can read without the host's help."""

    def __post_init__(self) -> None:
        self.step = self.checkpoint.step
        self.readers: set[object] = set()
        """A token for each lookup that is reading it."""
        self.plans: dict[bytes, Any] = {}
        """What the HTTP server has worked out for requests to this view."""

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.checkpoint, self.tables, self.patches, self.of)

    def whole(self, name: str) -> NDArray[Any]:
        """A copy of a whole tensor."""
        if name not in self.tables:
            raise lookups.unknown(name, self.tables, self.step)
        table = self.tables[name]
        matrix = table.matrix.copy()
        if name in self.patches:
            self.patches[name].lay_on(matrix)
        return np.ndarray(table.shape, table.array_dtype, matrix)
