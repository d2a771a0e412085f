"""Follows the store's catalog: it stores the roots, fills the status, and knows when to merge."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from deltadeck.errors import DeltaDeckError
from deltadeck.merge import summary
from deltadeck.merge.due import backlog_of, merge_due
from deltadeck.reports import SidecarStatus
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog

_BUSY_SHARE = 0.05
"""The share of time that looking may take: it competes with training for the CPU."""
_LONGEST_REST_SECONDS = 5.0
"""Any longer, and the resource would call a healthy run overdue."""
_AWAIT_SECONDS = 0.5
_STEPS = 10_000


class Watcher:
    def __init__(
        self,
        store: Store,
        wanted: Callable[[], bool],
        period: float,
        bound: Callable[[], float | None] = lambda: None,
    ) -> None:
        """Looks after each commit, and every `period` seconds, whenever `wanted()`."""
        self.status = SidecarStatus()
        self._store, self._wanted, self._period = store, wanted, period
        self._bound = bound
        self._catalog: Catalog | None = None
        self._lock = threading.Lock()
        self._bell = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="watcher", daemon=True).start()

    def ring_bell(self) -> None:
        self._bell.set()

    def look(self) -> SidecarStatus:
        with self._lock:
            try:
                self.status = with_catalog(self._store, self._summarize, self._catalog)
            except DeltaDeckError as error:
                self.status = replace(self.status, merge_due=False, error=str(error))
            return self.status

    def _run(self) -> None:
        while True:
            awaiting = self._catalog and self._catalog.incomplete  # No bell rings for other pods.
            self._bell.wait(min(self._period, _AWAIT_SECONDS) if awaiting else self._period)
            self._bell.clear()
            started = time.thread_time()
            if self._wanted():
                self.look()
            rest = (time.thread_time() - started) / _BUSY_SHARE
            time.sleep(min(max(rest, 0.2), _LONGEST_REST_SECONDS))

    def _summarize(self, catalog: Catalog) -> SidecarStatus:
        self._catalog = catalog
        if catalog.head is None:
            return SidecarStatus()
        head, backlog = catalog.find(), backlog_of(catalog)
        writable = not catalog.found.legacy
        if writable:
            catalog.publish_roots()
        return SidecarStatus(
            last_step=head.step,
            last_time=head.time,
            merge_due=writable and merge_due(backlog, self._bound()),
            merge_bytes=backlog.size + backlog.deltas,
            model_bytes=head.size,
            chain_bytes=backlog.size + backlog.deltas,
            checkpoints=summary.newest_checkpoints(catalog),
            steps=[checkpoint.step for checkpoint in catalog.lineage()[-_STEPS:]],
            stored_bytes=summary.stored_bytes(catalog),
        )
