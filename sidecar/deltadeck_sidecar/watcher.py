"""Follows the store's catalog for the status, and so knows when a merge is due."""

import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from deltadeck.errors import DeltaDeckError
from deltadeck.merge.due import merge_due
from deltadeck.reports import SidecarStatus
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import layers

_BUSY_SHARE = 0.05
"""The share of time that looking may take: it competes with training for the CPU."""


class Watcher:
    def __init__(self, store: Store, wanted: Callable[[], bool], period: float) -> None:
        """Looks after each commit, and every `period` seconds, whenever `wanted()`."""
        self.status = SidecarStatus()
        self._store, self._wanted, self._period = store, wanted, period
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
            self._bell.wait(self._period)
            self._bell.clear()
            started = time.thread_time()
            if self._wanted():
                self.look()
            time.sleep(max((time.thread_time() - started) / _BUSY_SHARE, 0.2))

    def _summarize(self, catalog: Catalog) -> SidecarStatus:
        self._catalog = catalog
        if catalog.head is None:
            return SidecarStatus()
        head = catalog.checkpoint(catalog.head)
        shards = list(layers.stored_shards(catalog.manifest(head.point)))
        chain = sum(layers.stored_size(shard.box, shard.chunks) for shard in shards)
        return SidecarStatus(
            last_step=head.step,
            last_time=head.time,
            merge_due=merge_due(shards, len(catalog.fresh)),
            merge_bytes=chain,
            model_bytes=head.size,
            chain_bytes=chain,
        )
