"""A store's newest checkpoint, held in tiers and kept fresh. This much needs no torch."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

from deltadeck.errors import ConfigError, DeltaDeckError, NoCheckpoint
from deltadeck.log import log
from deltadeck.mirror import updates
from deltadeck.mirror.disk import Disk
from deltadeck.mirror.version import Version
from deltadeck.serve.cache.lookups import Default, Defaults
from deltadeck.serve.cache.shared import SharedTier
from deltadeck.serve.cache.tiers import Answered, Tiers
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys, records
from deltadeck.store.format.records import Timeline
from deltadeck.units import parse_duration, parse_size

_LONGEST_REST_SECONDS = 30.0


@dataclass
class Stats:
    answered: dict[str, Answered]
    """By table."""
    changed_rows: int = 0
    read_bytes: int = 0
    """Of rows and ids, from the store."""
    failures: int = 0
    error: str | None = None
    """Why the last refresh failed, if it did."""
    fresh_at: float = 0.0
    """The last time at which the served checkpoint is known to have been the newest."""


class Replica:
    """The arguments are `EmbeddingServer`'s. Nothing is read before `start` or `follow`."""

    def __init__(
        self,
        uri: Uri,
        *,
        host_cache: str | int,
        disk: str | os.PathLike[str] | None,
        shared_cache: str | None,
        tables: str | Sequence[str] | None,
        default: Default,
        async_above: float | None,
        poll: str | timedelta | None,
    ) -> None:
        budget, defaults = parse_size(host_cache, "host_cache"), Defaults(default)
        self._poll = None if poll is None else parse_duration(poll, "poll")
        if self._poll == 0:
            raise ConfigError(f'poll is {poll!r}; write a duration above zero, as "500ms"')
        if async_above is not None and not (
            isinstance(async_above, int | float) and 0 <= async_above <= 1
        ):
            raise ConfigError(f"async_above is {async_above!r}; give a hit rate from 0 to 1")
        self._patterns = [tables] if isinstance(tables, str) else list(tables or ())
        self._store = open_store(uri)
        self.uri = self._store.uri
        self._disk = Disk(disk, self.uri, self._patterns)
        try:
            shared = SharedTier(shared_cache, self.uri, self._disk) if shared_cache else None
        except ConfigError:
            self._disk.close()
            raise
        self.tiers = Tiers(budget, shared, defaults, async_above)
        self.stats = Stats(self.tiers.answered)
        self._held: Version | None = None
        self._recalled = self._following = False
        self._catalog: Catalog | None = None
        self._closed = threading.Event()
        # One thread does every refresh, so Ctrl-C in the caller cannot leave one half done.
        self._worker = ThreadPoolExecutor(1, "deltadeck-refresh")
        _replicas.add(self)

    def refresh(self) -> int:
        """Move to the newest checkpoint and return its step. If that fails, the last one stays."""
        self._refuse_if_pinned("refresh")
        if self._closed.is_set():
            raise ConfigError("the server is closed")
        return self._worker.submit(self._refresh).result()

    def start(self) -> None:
        """Load a checkpoint, and follow the store. The local copy will do if the store fails."""
        try:
            self.refresh()
        except DeltaDeckError:
            if self.tiers.version is None:
                raise
        self.follow(at_once=False)

    def stop(self) -> None:
        """Stop following."""
        self._closed.set()

    def follow(self, at_once: bool) -> None:
        """Refresh in the background from now on."""
        if self._poll is not None:
            self._following = True
            arguments = self._poll, 0.0 if at_once else self._poll
            threading.Thread(None, self._follow, "deltadeck-follow", arguments, daemon=True).start()

    def close(self) -> None:
        self._refuse_if_pinned("close")
        self.stop()
        self._worker.shutdown()
        self.tiers.close()
        self._disk.close()
        self._held = None

    def _refuse_if_pinned(self, verb: str) -> None:
        if self.tiers.gate.pinned_here():
            raise ConfigError(f"cannot {verb} inside pinned(); leave that block first")

    def _follow(self, poll: float, rest: float) -> None:
        while not self._closed.wait(rest) and threading.main_thread().is_alive():
            started, rest = time.monotonic(), poll
            try:
                self.refresh()
            except Exception:  # Logged and counted. A damaged checkpoint is costly to try again.
                rest = max(poll, min(10 * (time.monotonic() - started), _LONGEST_REST_SECONDS))

    def _refresh(self) -> int:
        started = time.time()
        try:
            if not self._recalled:
                self._recall()
            with_catalog(self._store, self._advance, self._catalog)
        except Exception as error:
            self._catalog = None
            if not self._closed.is_set():
                self._report(error)
            raise
        if self.stats.error:
            log.info("following %s again", self.uri)
        self.stats.error, self.stats.fresh_at = None, started
        return self.tiers.current().checkpoint.step

    def _recall(self) -> None:
        with self._disk.errors():
            self._held, whole = self._disk.recall()
        self._recalled = True
        if self._held and whole:
            self.stats.fresh_at = self._held.checkpoint.time
            self._publish(self._held)

    def _advance(self, catalog: Catalog) -> None:
        head = catalog.head
        if head is None:
            raise NoCheckpoint(f"{self.uri} holds no checkpoint")
        # Not from the catalog, which remembers records: the store may have been made anew.
        nonce = records.fetch(self._store, keys.timeline(head.timeline), Timeline).nonce
        if nonce != catalog.timeline(head.timeline).nonce:
            return self._advance(Catalog(self._store))
        self._catalog = catalog
        served = self.tiers.version
        if served and (served.checkpoint.point, served.nonce) == (head, nonce):
            return None
        version = updates.next_version(catalog, self._held, self._disk, self._patterns, self._count)
        changed = sum(len(patch.ids) for patch in version.patches.values())
        self._publish(version)
        self.stats.changed_rows += changed
        return None

    def _publish(self, version: Version) -> None:
        first = self.tiers.version is None
        try:
            self.tiers.publish(version)
        except Exception:
            if self.tiers.version is None:  # The caches may be half switched: start from nothing.
                self._held = None
            raise
        self._held = version
        say = log.info if first else log.debug
        say("serving step %d of %s", version.checkpoint.step, self.uri)

    def _count(self, size: int) -> None:
        if self._closed.is_set():
            raise ConfigError("the server is closed")
        self.stats.read_bytes += size

    def _report(self, error: Exception) -> None:
        self.stats.failures += 1
        version, known = self.tiers.version, self.stats.error == str(error)
        self.stats.error = self.tiers.absence = str(error)
        if not known and (version or self._following):  # Otherwise the caller is told.
            state = f"still serving step {version.checkpoint.step}" if version else "not serving"
            log.warning("%s: %s", state, error, exc_info=not isinstance(error, DeltaDeckError))


_replicas: weakref.WeakSet[Replica] = weakref.WeakSet()


def _after_fork() -> None:
    """The parent goes on changing the mapped files, so a child would mix checkpoints."""
    for replica in _replicas:
        replica.stop()
        replica.tiers.disown()


os.register_at_fork(after_in_child=_after_fork)
