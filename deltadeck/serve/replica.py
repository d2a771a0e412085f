"""The chosen checkpoint of a store, held in tiers and kept fresh. This much needs no torch."""

import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

from deltadeck.errors import ConfigError, DeltaDeckError, NoCheckpoint
from deltadeck.log import log
from deltadeck.mirror import updates
from deltadeck.mirror.disk import Disk
from deltadeck.mirror.version import Version
from deltadeck.serve.cache.index import KeySource
from deltadeck.serve.cache.pacing import yielding_to_lookups
from deltadeck.serve.cache.publisher import Publisher
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import Answered, View
from deltadeck.serve.finite import FiniteCheck
from deltadeck.serve.keys import Keys
from deltadeck.serve.selection import Selection
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint
from deltadeck.units import parse_duration, parse_size

_LONGEST_REST_SECONDS = 30.0


@dataclass
class Stats:
    answered: dict[str, Answered]
    """For each table, how many ids each tier has answered."""
    changed_rows: int = 0
    read_bytes: int = 0
    """The bytes of rows and ids that were read from the store."""
    failures: int = 0
    error: str | None = None
    """Why the last refresh failed, if it did."""
    nonfinite_step: int | None = None
    """The newest step, if it is not served because of a NaN or an infinity."""
    fresh_at: float = 0.0
    """The last time at which the served checkpoint is known to have been the one to serve."""


class Workers(Protocol):
    """The other processes that answer lookups from this replica's memory."""

    def install(self, view: View) -> None: ...

    def report(self, stats: Stats) -> None: ...


class _NotFinite(Exception):
    """Names a tensor of a checkpoint that holds a NaN or an infinity."""


class Replica:
    """The arguments are `EmbeddingServer`'s. Nothing is read before `start` or `follow`."""

    def __init__(
        self,
        uri: Uri,
        tiers: Tiers,
        *,
        step: int | str | None,
        keys: Keys,
        tables: str | Sequence[str] | None,
        host_cache: str | int,
        disk: str | os.PathLike[str] | None,
        poll: str | timedelta | None,
        workers: Workers | None = None,
    ) -> None:
        budget, self._selection = (
            parse_size(host_cache, "host_cache"),
            Selection(step, tables, keys),
        )
        self._poll = None if poll is None else parse_duration(poll, "poll")
        if self._poll == 0:
            raise ConfigError(f'poll is {poll!r}; write a duration above zero, as "500ms"')
        self._store = open_store(uri)
        self.uri, self.tiers, self._workers = self._store.uri, tiers, workers
        self._disk = Disk(disk, self.uri)
        install = workers.install if workers else None
        self.publisher = Publisher(tiers, self._disk, self.uri, budget, install)
        self.stats = Stats(self.publisher.answered)
        self._held: Version | None = None
        """What the files hold. Until a checkpoint is served, it may be one that must not be."""
        self._held_is_chosen = self._recalled = self._following = False
        self._catalog: Catalog | None = None
        self._finite = FiniteCheck()
        self._refused: dict[tuple[str, Point], str] = {}
        """Checkpoints by nonce and point, each with a tensor that is not finite in it."""
        self._closed = threading.Event()
        # One thread does every refresh, so Ctrl-C in the caller cannot leave one half done.
        self._refresher = ThreadPoolExecutor(1, "deltadeck-refresh")
        _replicas.add(self)

    def refresh(self) -> int:
        """Move to the chosen checkpoint and return its step. If that fails, the last one stays."""
        self._refuse_if_pinned("refresh")
        if self._closed.is_set():
            raise ConfigError("the server is closed")
        return self._refresher.submit(self._refresh).result()

    def start(self) -> None:
        """Load a checkpoint, and follow the store. The local copy will do if the store fails."""
        try:
            self.refresh()
        except DeltaDeckError:
            if self.tiers.view is None:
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
        self._refresher.shutdown()
        self.tiers.close()
        self.publisher.close()
        self._disk.close()
        self._held, self._finite = None, FiniteCheck()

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
            self._recall()
            self.publisher.settle()
            with yielding_to_lookups(self.tiers):
                with_catalog(self._store, self._advance, self._catalog)
        except Exception as error:
            self._catalog = None
            if not self._closed.is_set():
                self._fall_back()
                self._report(error)
            raise
        else:
            if self.stats.error:
                log.info("following %s again", self.uri)
            self.stats.error = None
            if self.stats.nonfinite_step is None:
                self.stats.fresh_at = started
        finally:
            if self._workers:
                self._workers.report(self.stats)
        return self.tiers.current().step

    def _recall(self) -> None:
        if not self._recalled:
            with self._disk.errors():
                self._held, label = self._disk.recall()
            self._recalled, self._held_is_chosen = True, label == self._selection.label

    def _fall_back(self) -> None:
        """Serve the local copy, if a server with these options was serving it."""
        if self._held and self._held_is_chosen and not self.publisher.version:
            self.stats.fresh_at, self._held_is_chosen = self._held.checkpoint.time, False
            self._publish(self._held, self._selection.key_sources(self._held))

    def _advance(self, catalog: Catalog) -> None:
        if catalog is self._catalog:
            return
        if self._selection.step is not None:
            self._move(catalog, catalog.find(self._selection.step))
        else:
            self._move_to_newest_finite(catalog)
        self._catalog = catalog

    def _move_to_newest_finite(self, catalog: Catalog) -> None:
        newest, refused = catalog.find(), {}
        for checkpoint in self._candidates(catalog, newest):
            key = catalog.nonce(checkpoint.point), checkpoint.point
            try:
                if key in self._refused:
                    raise _NotFinite(self._refused[key])
                self._move(catalog, checkpoint)
                break
            except _NotFinite as error:
                refused[key] = self._refused[key] = str(error)
            except ConfigError:
                if not refused:
                    raise
                break  # The tensors to serve did not exist yet.
        self._refused, known = refused, self.stats.nonfinite_step is not None
        self.stats.nonfinite_step = newest.step if refused else None
        if refused:
            reason = (
                f"{next(iter(refused.values()))} holds a NaN or an infinity at step {newest.step}"
            )
            advice = "roll the run back, or name a step to serve it anyway"
            if self.tiers.view is None:
                raise NoCheckpoint(f"{self.uri} has no finite checkpoint: {reason}; {advice}")
            if not known:
                log.warning("%s, so step %d is served; %s", reason, self.tiers.view.step, advice)

    def _candidates(self, catalog: Catalog, newest: Checkpoint) -> Iterator[Checkpoint]:
        """The newest checkpoint and those that led to it, back to the one being served."""
        yield newest
        served = self.publisher.version
        for checkpoint in reversed(catalog.lineage()):
            point = checkpoint.point
            if (
                served
                and point <= served.checkpoint.point
                and catalog.nonce(point) == served.nonce
                and catalog.in_lineage(served.checkpoint.point)
            ):
                return
            yield checkpoint

    def _move(self, catalog: Catalog, checkpoint: Checkpoint) -> None:
        """Serve a checkpoint. Unless it was chosen by name, it must be finite."""
        served, step = self.publisher.version, self._selection.step
        identity = checkpoint.point, catalog.nonce(checkpoint.point)
        if served and (served.checkpoint.point, served.nonce) == identity:
            return
        wanted, sources = self._selection.tensors(catalog, checkpoint)
        if step is None and (known := self._finite.still_bad(catalog, wanted)):
            raise _NotFinite(known.table.name)
        arguments = catalog, checkpoint, wanted, self._held, self._disk, self._count
        with updates.next_version(*arguments, keep_undo=isinstance(step, str)) as version:
            bad = self._finite.bad_rows(catalog, version)
            refused = bool(bad) and step is None
            if refused and (served or self._held_is_chosen):
                raise _NotFinite(bad[0].table.name)
            self._disk.remember(version, None if refused else self._selection.label)
        if refused:  # Nothing is served yet, so keep it: an earlier one differs by few rows.
            version.settle()
            self._held = version
            self._finite.note(version, bad)
            raise _NotFinite(bad[0].table.name)
        if bad:
            name = bad[0].table.name
            log.warning("%s holds a NaN or an infinity at step %d", name, checkpoint.step)
        if isinstance(step, int) and not (checkpoint.keep or identity[0] in catalog.tags.values()):
            log.warning("step %d is not kept, so a merge may drop it; keep it, or tag it", step)
        self.stats.changed_rows += sum(len(patch.ids) for patch in version.patches.values())
        self._publish(version, sources)
        self._finite.note(version, bad)

    def _publish(self, version: Version, sources: dict[str, KeySource]) -> None:
        chosen = self.publisher.version is None or self._selection.step is not None
        try:
            self.publisher.publish(version, sources)
        finally:
            self._held = self.publisher.version or self._held
        self.publisher.settle()
        say = log.info if chosen else log.debug
        say("serving step %d of %s", version.checkpoint.step, self.uri)

    def _count(self, size: int) -> None:
        if self._closed.is_set():
            raise ConfigError("the server is closed")
        self.stats.read_bytes += size

    def _report(self, error: Exception) -> None:
        self.stats.failures += 1
        view, known = self.tiers.view, self.stats.error == str(error)
        self.stats.error = self.tiers.absence = str(error)
        if not known and (view or self._following):  # Otherwise the caller is told.
            state = f"still serving step {view.step}" if view else "not serving"
            log.warning("%s: %s", state, error, exc_info=not isinstance(error, DeltaDeckError))


_replicas: weakref.WeakSet[Replica] = weakref.WeakSet()


def _after_fork() -> None:
    """The parent goes on changing the mapped files, so a child would mix checkpoints."""
    for replica in _replicas:
        replica.stop()
        replica.tiers.disown()


os.register_at_fork(after_in_child=_after_fork)
