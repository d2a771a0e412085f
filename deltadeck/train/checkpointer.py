"""`deltadeck.Checkpointer`: the three lines in a training loop."""

import os
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from datetime import timedelta
from types import TracebackType
from typing import Any, NamedTuple, Self

from deltadeck import settings
from deltadeck.errors import ConfigError, DeltaDeckError, NoCheckpoint, StateError
from deltadeck.log import log
from deltadeck.staging.hosts import Host
from deltadeck.staging.lane import Lane
from deltadeck.store.backends.probe import probe
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format.keys import Point
from deltadeck.store.format.policy import Retention
from deltadeck.train import attachment, process
from deltadeck.train.capture.lookups.finder import Lookups
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.capture.writer import Writer
from deltadeck.train.counter import StepCounter
from deltadeck.train.distributed.ranks import Ranks, launched
from deltadeck.train.pacer import Pacer
from deltadeck.train.process import termination
from deltadeck.train.restore.restorer import restore
from deltadeck.train.restore.source import Choice, check_step
from deltadeck.train.schedule import Schedule, Stats
from deltadeck.train.state.training_state import State
from deltadeck.units import format_size, parse_duration, parse_interval

_SIDECAR_EXIT_SECONDS = 30.0


class _Origin(NamedTuple):
    """What the next timeline starts from."""

    fork: Point | None
    rollback: tuple[str, int] | None = None


class Checkpointer:
    """Checkpoints `state` as it is trained, writing only the rows that changed.

    Args:
        state: Maps names to tensors, or to objects with `state_dict` and `load_state_dict`.
        uri: A folder or `s3://bucket/prefix`. In an injected pod the resource gives it.
        every: Steps, or a duration such as "30s". By default 30 s, stretched if checkpoints would
            cost over 3% of the training time.
        track: "scan" finds changed rows by their content, whatever wrote them. "lookups" reads only
            the embedding rows that were looked up, and may miss other writes to those tables.
        read_only: Only restore: start no sidecar, and refuse to write.
        retention: Which periodic checkpoints merges retain. It is stored with the run.
        init_from: Another store, to restore from while this one is empty.
        timeout: How long `save`, `wait` and `close` wait while nothing progresses, and how long
            this waits for the other ranks to make their Checkpointer.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        uri: Uri | None = None,
        *,
        every: int | str | timedelta | None = None,
        track: str = "scan",
        read_only: bool = False,
        retention: Retention | None = None,
        init_from: Uri | None = None,
        timeout: str | timedelta = "2m",
    ) -> None:
        if track not in ("scan", "lookups"):
            raise ConfigError(f'track is {track!r}; write "scan" or "lookups"')
        if not isinstance(retention, Retention | None):
            raise ConfigError(f"retention is {retention!r}; give a deltadeck.Retention")
        self._state = State(state)
        adapters = self._state.adapters.values()
        interval = None if every is None else parse_interval(every)
        self._timeout, self._retention = parse_duration(timeout, "timeout"), retention
        self._init_from = init_from or os.environ.get(settings.INIT_FROM)
        self._store = open_store(attachment.resolve_uri(uri, read_only), self._timeout)
        self.uri = self._store.uri
        self.stats = Stats()
        alone = read_only and not (launched() and any(adapter.collective() for adapter in adapters))
        self._ranks, self._scanner = Ranks(alone, self._timeout), DirtyScanner()
        self._counter = StepCounter()
        self._origin: _Origin | None = None
        self._pacer: Pacer | None = None
        self._host: Host | None = None
        self._lane: Lane | None = None
        self._restores = 0
        self._refusal: str | None = "was made with read_only=True" if read_only else None
        self._cleanup = cleanup = ExitStack()
        if not read_only:
            self._ranks.lead(lambda: probe(self._store))
            size = sum(adapter.size() for adapter in adapters)
            self._host, self._lane = attachment.attach(self.uri, size, self._ranks, self._timeout)
            self._schedule = Schedule(interval, self._lane.link.directives, self.stats)
            self._lane.link.tell(interval_seconds=self._schedule.expected_seconds)
            cleanup.callback(self._host.stop, 0)
            cleanup.callback(self._scanner.close)
            cleanup.callback(self._lane.close)
            cleanup.callback(termination.unwatch, id(self))
            if track == "lookups":
                self._scanner.guide = Lookups(self._state.models(), self._ranks.count > 1, cleanup)
        for adapter in adapters:
            adapter.watch(self._counter.note, cleanup)
        self._finalizer = weakref.finalize(self, cleanup.close)
        process.on_fork(self._forget)

    def restore(self, step: int | None = None, *, exclude: Iterable[str] = ()) -> int:
        """Load the newest checkpoint, or that of `step`, in place. Returns the steps completed.

        An empty store gives 0. Names in `exclude` are left as they are.
        """
        if not self._finalizer.alive:
            raise ConfigError(f"this Checkpointer {self._refusal}")
        started, step = time.perf_counter(), check_step(step)
        adapters = self._state.without(exclude)
        if self._pacer:
            self._ranks.gather(self._drain)
        self._origin = self._pacer = None
        self._scanner.shards.clear()
        rollback = None
        if step is not None and attachment.in_pod() and self._lane and not self._restores:
            rollback = os.environ.get(settings.WORKLOAD, ""), step
        self._restores += 1

        def choose(catalog: Catalog) -> Choice | None:
            if catalog.head is None:
                return None
            if rollback in catalog.timeline(catalog.head.timeline).rollbacks:
                log.info("the rollback to step %d has been made; resuming after it", step)
                return Choice.of(catalog, None)
            return Choice.of(catalog, step)

        store = self._store
        done = restore(store, choose, adapters, self._ranks, self._scanner)
        fork = done[0].checkpoint.point if done else None
        if not done and self._init_from:
            store = open_store(self._init_from)
            done = restore(
                store, lambda c: Choice.of(c, step), adapters, self._ranks, self._scanner
            )
        if done:
            (choice, filled), seconds = done, time.perf_counter() - started
            log.info(
                "resumed at step %d from %s (read %s in %.2f s; %d of %d objects written by"
                " merges)",
                *(choice.checkpoint.step, store.uri, format_size(filled.size), seconds),
                *(filled.merged_objects, filled.objects),
            )
        elif step:
            raise NoCheckpoint(f"{self.uri} holds no checkpoint, so none of step {step}")
        else:
            log.info("%s holds no checkpoint; starting at step 0", self.uri)
        self._counter.reset(done[0].checkpoint.step if done else 0)
        self._origin = _Origin(fork, rollback)
        if self._lane:
            termination.watch(self)
            self._schedule.restart()
            self._lane.show_step(self._counter.steps)
            self._lane.link.tell(restored_step=self._counter.steps)
        return self._counter.steps

    def step(self) -> None:
        """Count one finished step, and checkpoint if one is due."""
        pacer = self._pacer or self._begin()
        step = self._counter.step()
        self._writable().show_step(step)
        if pacer.after_step(step):
            log.info("SIGTERM: saving step %d and exiting", step)
            self._finish(sidecar_timeout=0)
            raise SystemExit(process.EXIT_CODE)

    def save(self, *, keep: bool = True) -> None:
        """Checkpoint this very step, and return once it is staged. If kept, it stays for good."""
        pacer, lane = self._pacer or self._begin(), self._writable()
        if not pacer.checkpoint(self._settle(), keep, self._timeout):
            raise lane.stuck(self._timeout)
        lane.flush()

    def wait(self) -> None:
        """Block until all that was captured is durable, or raise why it is not."""
        pacer = self._pacer
        # Ranks wait apart, and the middle of a step is no checkpoint; else a pre-copy closes now.
        if pacer and pacer.precopying and self._ranks.count == 1 and not self._counter.unsettled:
            self.save(keep=False)
        self._drain()

    def close(self) -> None:
        """Save, if a step has passed since the last save, and wait until that is durable."""
        if self._finalizer.alive:
            self._finish(_SIDECAR_EXIT_SECONDS)
            if termination.requested and self._host:
                raise SystemExit(process.EXIT_CODE)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
            return
        try:  # This step is half done, and the other ranks may be gone: only finish what is staged.
            if self._lane:
                self._lane.drain(10, ignore_errors=False)
        except DeltaDeckError as failure:
            log.warning("the last checkpoint was not stored: %s", failure)
        finally:
            self._release(sidecar_timeout=1)

    def _writable(self) -> Lane:
        if self._lane is None:
            raise ConfigError(f"this Checkpointer {self._refusal}, so it cannot write")
        return self._lane

    def _begin(self) -> Pacer:
        """Take over the store. Until now this process has only looked."""
        lane, origin = self._writable(), self._origin

        def claim() -> timeline.Claim:
            if origin is None and with_catalog(self._store, lambda catalog: catalog.head):
                raise StateError(
                    f"{self.uri} holds checkpoints; call restore() first, or use another store"
                )
            fork, rollback = origin or (None, None)
            return timeline.claim(self._store, fork, self._ranks.count, self._retention, rollback)

        values, ranks = self._state.values, self._ranks
        writer = Writer(lane, ranks, self._scanner, ranks.lead(claim))
        termination.watch(self)
        self._pacer = Pacer(writer, lane, ranks, self._schedule, values, self._counter.origin)
        return self._pacer

    def _settle(self) -> int:
        # A rank that holds no table does not see a fused optimizer step.
        counter = self._counter
        counter.unsettled = any(self._ranks.gather(lambda: counter.unsettled))
        return counter.settle()

    def _drain(self) -> None:
        if self._lane and not self._lane.drain(self._timeout):
            raise self._lane.stuck(self._timeout)

    def _finish(self, sidecar_timeout: float) -> None:
        try:
            if self._lane:
                saved = self._pacer.saved_step if self._pacer else self._counter.origin
                steps = self._settle()
                if any(self._ranks.gather(lambda: steps != saved)):
                    self.save(keep=False)
            self._ranks.gather(self._drain)
            self._ranks.close()
        except BaseException:
            sidecar_timeout = 0  # It goes on trying by itself.
            raise
        finally:
            self._release(sidecar_timeout)

    def _release(self, sidecar_timeout: float) -> None:
        if self._finalizer.alive:
            self._lane, self._pacer, self._refusal = None, None, "is closed"
            self._finalizer()
            if self._host:
                self._host.stop(sidecar_timeout)

    def _forget(self) -> None:
        self._finalizer.detach()
        if self._lane:
            self._lane.link.forget()
        self._lane, self._pacer, self._refusal = None, None, "belongs to the parent process"
