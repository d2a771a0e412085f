"""Answers lookups from the host cache, the shared cache and the disk, at exactly one checkpoint.

A lookup takes no lock. It registers with the current view and reads only that, and whoever installs
the next view waits for the last one's readers before changing anything that they could read.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import ConfigError, DeltaDeckError, NoCheckpoint
from deltadeck.mirror.version import Ids, take
from deltadeck.serve.cache import kernels, lookups
from deltadeck.serve.cache.gate import Gate
from deltadeck.serve.cache.host import distinct
from deltadeck.serve.cache.lookups import Bags, Default, Defaults
from deltadeck.serve.cache.shared import SharedTier
from deltadeck.serve.cache.view import Fates, TableView, View
from deltadeck.store.io.sinks import Matrix

Defaulted = NDArray[np.bool_] | None
_MOST_INSERTIONS = 64
"""Beyond this backlog a lookup fetches its own misses."""
_DRAIN_SECONDS = 0.0002


class WouldWait(Exception):
    """A lookup that must not wait needs a row from the disk or from the shared cache."""


class Found(NamedTuple):
    rows: NDArray[Any]
    defaulted: Defaulted
    """Which ids got the default vector. None if none did."""


class Tiers:
    """The arguments are `EmbeddingServer`'s."""

    def __init__(self, shared_cache: str | None, default: Default, async_above: float | None):
        if async_above is not None and not (
            isinstance(async_above, int | float) and 0 <= async_above <= 1
        ):
            raise ConfigError(f"async_above is {async_above!r}; give a hit rate from 0 to 1")
        self.defaults, self._async_above = Defaults(default), async_above
        self.shared = SharedTier(shared_cache) if shared_cache else None
        self.direct = self.shared is None and async_above is None
        """True if a miss of the host cache goes straight to the disk."""
        self.gate = Gate()
        self.threads: Callable[[], int] = lambda: 1
        """How many threads may share a large lookup."""
        self.view: View | None = None
        self.was_read = False
        """Set by every lookup, for whoever wants to know whether any come."""
        self.absence = "no checkpoint has been loaded yet"
        self._inserter = ThreadPoolExecutor(1, "deltadeck-insert")
        self._insertions = threading.Semaphore(_MOST_INSERTIONS)

    def current(self) -> View:
        if (view := self.view) is None:
            raise NoCheckpoint(f"there is nothing to serve: {self.absence}")
        return view

    def read[Result](self, action: Callable[..., Result], *arguments: Any) -> Result:
        """Call `action` with the current view and these arguments."""
        token, self.was_read = object(), True
        while True:
            view = self.view or self.current()
            try:
                view.readers.add(token)
                if view is self.view:  # Otherwise `install` may have missed the token.
                    return action(view, *arguments)
            finally:
                view.readers.discard(token)

    def install(self, view: View) -> None:
        """Make new lookups read this view, and return once none reads an earlier one."""
        for table in view.of.values():
            table.cache.expect_lookups()
        old = self.view
        with self.gate.switch() if old and old.checkpoint is not view.checkpoint else nullcontext():
            self.view = view
        while old and old.readers:
            time.sleep(_DRAIN_SECONDS)

    def disown(self) -> None:
        """Serve nothing in a forked child, where the parent's threads may have left locks held."""
        self.gate, self.view = Gate(), None
        self.absence = "the server belongs to the parent process; open one after the fork"

    def close(self) -> None:
        self.view, self.absence = None, "the server is closed"
        self._inserter.shutdown(cancel_futures=True)
        if self.shared:
            self.shared.close()

    def find(
        self,
        view: View,
        name: str,
        ids: Ids,
        bags: Bags | None = None,
        by_row: bool = False,
        wait: bool = True,
    ) -> Found:
        """The rows of some ids in the shape of the ids, or one row for each bag."""
        table = view.of.get(name)
        if table is None:
            return self._unknown(view, name, ids, bags)
        if by_row:
            table = table.by_row
        out = np.empty((bags.size if bags else ids.size, table.width), np.uint8)
        marks = self.fill(view, table, ids.ravel(), out, bags, wait, self._async_above is not None)
        shape = (bags.size,) if bags else ids.shape
        rows = np.ndarray(shape + table.row_shape, table.dtype, out)
        return Found(rows, None if marks is None else marks.reshape(ids.shape))

    def fill(
        self,
        view: View,
        table: TableView,
        ids: Ids,
        out: Matrix,
        bags: Bags | None = None,
        wait: bool = True,
        lazy: bool = False,
    ) -> Defaulted:
        """Fill `out`. If `lazy`, misses may get the default vector and be fetched later."""
        if not wait and table.keys_on_disk:
            raise WouldWait
        threads = self.threads_for(view) if len(ids) > table.few else 1
        if lazy or self.shared:
            on_miss = kernels.SKIP if wait and not bags else kernels.GIVE_UP
        else:
            on_miss = kernels.READ if wait else kernels.READ_IF_IN_MEMORY
        fates = np.zeros(len(ids), np.uint8)
        unanswered = table.lookup(ids, out, fates, on_miss, bags, threads)
        if unanswered > 0:
            return self._complete(view, table, ids, out, fates, on_miss == kernels.SKIP, lazy)
        if unanswered == 0:
            return None
        if not (wait and bags):
            raise WouldWait
        rows = np.empty((len(ids), table.width), np.uint8)
        marks = self.fill(view, table, ids, rows, lazy=lazy)
        table.pool(rows, out, bags)
        return marks

    def threads_for(self, view: View) -> int:
        """How many threads a large lookup takes: only one, if others are running beside it."""
        return self.threads() if len(view.readers) == 1 else 1

    def defaulted(self, view: View, table: TableView, ids: Ids) -> NDArray[np.bool_]:
        """Mark the ids to which `kernels.lookup_at` gave the default row, if they may have it."""
        outside = table.rows_of(flat := ids.ravel()).view(np.uint64) >= len(table.table.matrix)
        self.check_outside(view, table, flat[outside])
        table.count("default", int(np.count_nonzero(outside)))
        return outside.reshape(ids.shape)

    def check_outside(self, view: View, table: TableView, ids: Ids) -> None:
        """Raise for ids that have no row, unless there is a default vector."""
        if len(ids) and not self.defaults.check(table.table):
            raise lookups.outside(table.table, ids[0], table.keys is not None, view.step)

    def defer(self, hit_rate: float, insert: Callable[[View], object]) -> bool:
        """Have misses inserted in the background, if that is allowed at this hit rate."""
        threshold = self._async_above
        if threshold is None or hit_rate < threshold or not self._insertions.acquire(False):
            return False

        def run() -> None:
            self._insertions.release()
            with suppress(DeltaDeckError, KeyError):  # The table may have gone since.
                self.read(insert)

        try:
            self._inserter.submit(run)
        except RuntimeError:  # The server is being closed.
            return False
        return True

    def _complete(
        self,
        view: View,
        table: TableView,
        ids: Ids,
        out: Matrix,
        fates: Fates,
        skipped: bool,
        lazy: bool,
    ) -> Defaulted:
        """Deal with the ids that are outside the table, and with misses if they were skipped."""
        marks = fates == kernels.OUTSIDE
        self.check_outside(view, table, ids[marks])
        if skipped and len(places := np.flatnonzero(fates == kernels.MISS)):
            missed, name = table.rows_of(ids[places]), table.table.name

            def insert(view: View) -> None:
                table = view.of[name].uncounted
                self.fill(view, table, missed, np.empty((len(missed), table.width), np.uint8))

            if lazy and self.defer(np.count_nonzero(fates == kernels.HIT) / len(ids), insert):
                self.defaults.check(table.table)
                marks[places] = True
            else:
                out[places] = self._below(table, missed)
        table.count("default", count := int(np.count_nonzero(marks)))
        return marks if count else None

    def _below(self, table: TableView, missed: Ids) -> Matrix:
        """Rows from under the host cache, each fetched once."""
        ids, inverse = distinct(missed)
        matrix = table.table.matrix
        changed = table.patch[1].ids if table.patch else ids[:0]
        patched = (changed.searchsorted(ids) != changed.searchsorted(ids, "right")).any()
        if patched or ids.min() < 0 or ids.max() >= len(matrix):
            raise lookups.BadLookup("the ids were changed during their lookup")
        if self.shared and table.shared:
            rows, found = self.shared.get(table.shared, ids)
            if len(rest := ids[~found]):
                rows[~found] = read = take(matrix, rest)
                self.shared.put(table.shared, rest, read)
        else:
            rows, found = take(matrix, ids), np.zeros(len(ids), np.bool_)
        table.cache.insert(ids, rows)
        table.count("shared", shared := int(found[inverse].sum()))
        table.count("disk", len(missed) - shared)
        return take(rows, inverse)

    def _unknown(self, view: View, name: str, ids: Ids, bags: Bags | None) -> Found:
        vector = self.defaults.vector(name)
        if vector is None or not vector.ndim or name in view.tables or bags:
            raise lookups.unknown(name, view.tables, view.step)
        rows = np.broadcast_to(vector, ids.shape + vector.shape).astype(np.float32, order="C")
        return Found(rows, np.ones(ids.shape, np.bool_))
