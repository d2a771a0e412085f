"""Answers lookups from the host cache, the shared cache and the disk, at exactly one checkpoint.

One lock covers a lookup and the switch to the next checkpoint. All that is slow about a switch
comes before it, or after: lookups read changed rows from the journal until the files have them.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import DeltaDeckError, NoCheckpoint
from deltadeck.mirror.version import Ids, Table, Version
from deltadeck.serve.cache import kernels, lookups
from deltadeck.serve.cache.gate import Gate
from deltadeck.serve.cache.host import Fates, HostCache, distinct
from deltadeck.serve.cache.lookups import Defaults
from deltadeck.serve.cache.sets import Caches, Tier
from deltadeck.serve.cache.shared import SharedTier
from deltadeck.store.io.sinks import Matrix

Marks = NDArray[np.bool_] | None
_MOST_INSERTIONS = 64
"""Beyond this backlog a lookup fetches its own misses."""


@dataclass(slots=True)
class Answered:
    """How many ids of a table each tier has answered."""

    gpu: int = 0
    host: int = 0
    shared: int = 0
    disk: int = 0
    default: int = 0


class Found(NamedTuple):
    rows: NDArray[Any]
    defaulted: Marks
    """Which ids got the default vector. None if none did."""


class Tiers:
    def __init__(
        self, budget: int, shared: SharedTier | None, defaults: Defaults, async_above: float | None
    ) -> None:
        self.lock, self.gate = threading.Lock(), Gate()
        self.defaults, self._async_above, self._shared = defaults, async_above, shared
        self.host = Caches(budget, HostCache, lambda: self.lock)
        self.tiers: list[Tier] = [self.host, *([shared] if shared else [])]
        self.direct = shared is None and async_above is None
        """Whether a miss of the host cache goes straight to the disk."""
        self.threads: Callable[[], int] = lambda: 1
        """How many may share a large lookup."""
        self.version: Version | None = None
        self.absence = "no checkpoint has been loaded yet"
        self.answered: dict[str, Answered] = defaultdict(Answered)
        self._inserter = ThreadPoolExecutor(1, "deltadeck-insert")
        self._insertions = 0

    def current(self) -> Version:
        if (version := self.version) is None:
            raise NoCheckpoint(f"there is nothing to serve: {self.absence}")
        return version

    def publish(self, version: Version) -> None:
        for tier in self.tiers:
            tier.prepare(version)
        with self.gate.switch(), self.lock:
            try:
                for tier in self.tiers:
                    tier.switch(version)
            except BaseException:  # Nothing is served from a tier that is half switched.
                self.version, self.host.of = None, {}
                raise
            self.version = version
        for name, patch in version.patches.items():
            patch.lay_on(version.tables[name].matrix)
        with self.lock:
            for name in version.patches.keys() & self.host.of.keys():
                self.host.of[name].settled()
            version.patches = {}

    def disown(self) -> None:
        """In a forked child, where the parent's threads may have left locks held."""
        self.lock, self.gate, self.version = threading.Lock(), Gate(), None
        self.absence = "the server belongs to the parent process; open one after the fork"

    def close(self) -> None:
        with self.lock:
            self.version, self.absence = None, "the server is closed"
            self.host.of, self.tiers = {}, []
        self._inserter.shutdown(cancel_futures=True)
        if self._shared:
            self._shared.close()

    def lookup(self, wanted: Mapping[str, Ids]) -> tuple[int, dict[str, Found]]:
        """The step, and for each table its rows in the shape of its ids."""
        with self.lock:
            step = self.current().checkpoint.step
            return step, {name: self.find(name, ids) for name, ids in wanted.items()}

    def whole(self, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        """Copies of whole tensors. The caller has pinned the checkpoint."""
        version, found = self.current(), {}
        patches = version.patches
        for name in names:
            if name not in version.tables:
                raise lookups.unknown(name, version.tables, version.checkpoint.step)
            table = version.tables[name]
            matrix = table.matrix.copy()
            if name in patches:
                patches[name].lay_on(matrix)
            found[name] = np.ndarray(table.shape, table.array_dtype, matrix)
        return found

    # The caller holds the lock for all that follows.

    def find(self, name: str, ids: Ids) -> Found:
        cache = self.host.of.get(name)
        if cache is None:
            return self._unknown(name, ids)
        table, flat = cache.table, ids.ravel()
        out = np.empty((len(flat), cache.width), np.uint8)
        marks = self.fetch(name, flat, out, self.answered[name], self._async_above is not None)
        rows = np.ndarray(ids.shape + table.shape[1:], table.array_dtype, out)
        return Found(rows, None if marks is None else marks.reshape(ids.shape))

    def fetch(self, name: str, ids: Ids, out: Matrix, answered: Answered, lazy: bool) -> Marks:
        """Fill `out`. If `lazy`, misses may get the default vector and be fetched later."""
        cache, fates = self.host.of[name], np.empty(len(ids), np.uint8)
        deep = not lazy and self._shared is None
        misses, outside = cache.gather(ids, out, fates, deep, self.threads())
        if outside:
            self.check_outside(cache.table, ids[fates == kernels.OUTSIDE])
        hits, marks = len(ids) - misses - outside, None
        answered.host += hits
        if misses and deep:
            cache.admit(ids, fates)
            answered.disk += misses
        elif misses:
            places = np.flatnonzero(fates == kernels.MISS)
            missed = ids[places]
            if lazy and self.defer(hits / len(ids), lambda: self._insert(name, missed)):
                marks = fates != kernels.HIT
            else:
                out[places] = self._below(cache, missed, answered)
        if outside and marks is None:
            marks = fates == kernels.OUTSIDE
        if marks is not None:
            out[marks] = self.defaults.row(cache.table)
            answered.default += int(marks.sum())
        return marks

    def check_outside(self, table: Table, ids: Ids) -> None:
        if len(ids) and self.defaults.vector(table.name) is None:
            raise lookups.outside(table, ids[0], self.current().checkpoint.step)

    def defer(self, hit_rate: float, insert: Callable[[], object]) -> bool:
        """Have misses inserted in the background, if that is allowed at this hit rate."""
        threshold = self._async_above
        if threshold is None or hit_rate < threshold or self._insertions >= _MOST_INSERTIONS:
            return False

        def run() -> None:
            with self.lock, suppress(DeltaDeckError, KeyError):  # The table may have gone since.
                self._insertions -= 1
                self.current()
                insert()

        self._insertions += 1
        self._inserter.submit(run)
        return True

    def _insert(self, name: str, ids: Ids) -> None:
        out = np.empty((len(ids), self.host.of[name].width), np.uint8)
        self.fetch(name, ids, out, Answered(), lazy=False)

    def _below(self, cache: HostCache, missed: Ids, answered: Answered) -> Matrix:
        """Rows from under the host cache, each fetched once."""
        ids, inverse = distinct(missed)
        if self._shared:
            rows, found = self._shared.get(cache.table, ids)
        else:
            rows, found = np.empty((len(ids), cache.width), np.uint8), np.zeros(len(ids), np.bool_)
        if len(rest := ids[~found]):
            read = np.empty((len(rest), cache.width), np.uint8)
            fates: Fates = np.empty(len(rest), np.uint8)
            if cache.gather(rest, read, fates, deep=True)[1]:
                raise lookups.BadLookup("the ids were changed during their lookup")
            rows[~found] = read
            if self._shared:
                self._shared.put(cache.table, rest, read)
        cache.insert(ids, rows)
        answered.shared += (shared := int(found[inverse].sum()))
        answered.disk += len(missed) - shared
        return rows[inverse]

    def _unknown(self, name: str, ids: Ids) -> Found:
        version, vector = self.current(), self.defaults.vector(name)
        if vector is None or not vector.ndim or name in version.tables:
            raise lookups.unknown(name, version.tables, version.checkpoint.step)
        rows = np.broadcast_to(vector, ids.shape + vector.shape).astype(np.float32, order="C")
        return Found(rows, np.ones(ids.shape, np.bool_))
