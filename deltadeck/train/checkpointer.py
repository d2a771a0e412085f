"""`deltadeck.Checkpointer`: the three lines in a training loop."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import Any, Self, SupportsFloat

from deltadeck import settings
from deltadeck.errors import ConfigError, DeltaDeckError
from deltadeck.log import log
from deltadeck.staging.arena import Word
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.format.policy import Retention
from deltadeck.train import attachment, process
from deltadeck.train.capture.lookups.finder import Lookups
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.counter import StepCounter
from deltadeck.train.distributed.ranks import Ranks, launched
from deltadeck.train.ending import Ending, raised_by_signal_handler
from deltadeck.train.phase import Phase
from deltadeck.train.restore.cache import Cache
from deltadeck.train.restore.policy import Request, restore_run
from deltadeck.train.restore.warm_start import WarmStart
from deltadeck.train.saver import Saver, plain_tensors
from deltadeck.train.schedule import Schedule, Stats
from deltadeck.train.state.training_state import State
from deltadeck.train.termination import EXIT_CODE, Registration, termination
from deltadeck.units import Interval, parse_duration, parse_interval, parse_metrics

_SIDECAR_EXIT_SECONDS = 30.0


class Checkpointer:
    """Checkpoints `state` as it is trained, writing only the rows that changed.

    Args:
        state: Maps names to tensors, or to objects with `state_dict` and `load_state_dict`.
        uri: A folder or a bucket's URI. In an injected pod the resource gives it.
        every: Steps, or a duration such as "30s". By default 30 s, stretched if checkpoints would
            cost over 3% of the training time.
        track: "scan" finds changed rows by their content, whatever wrote them. "lookups" reads only
            the embedding rows that were looked up, and may miss other writes to those tables.
        read_only: Only restore: start no sidecar, and refuse to write.
        retention: Which periodic checkpoints merges retain. It is stored with the run.
        init_from: Another store or a `WarmStart`, to restore from while this store is empty.
        cache: A folder on the node's own disk. It keeps a copy of this rank's state, from which a
            restart reads instead of the store. In an injected pod the resource gives it.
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
        init_from: Uri | WarmStart | None = None,
        cache: str | os.PathLike[str] | None = None,
        timeout: str | timedelta = "2m",
    ) -> None:
        if track not in ("scan", "lookups"):
            raise ConfigError(f'track is {track!r}; write "scan" or "lookups"')
        if not isinstance(retention, Retention | None):
            raise ConfigError(f"retention is {retention!r}; give a deltadeck.Retention")
        self._state = State(state)
        adapters = self._state.adapters.values()
        interval = None if every is None else parse_interval(every)
        self._timeout = parse_duration(timeout, "timeout")
        self._init_from = init_from or os.environ.get(settings.INIT_FROM)
        self._store = open_store(attachment.resolve_uri(uri, read_only), self._timeout)
        self.uri = self._store.uri
        self._cache = Cache.of(cache, self.uri, in_pod=attachment.in_pod(), writer=not read_only)
        alone = read_only and not (launched() and any(adapter.collective() for adapter in adapters))
        self._ranks, self._scanner = Ranks(alone, self._timeout), DirtyScanner()
        self._counter, self._stats, self._registration = StepCounter(), Stats(), Registration()
        self._saver: Saver | None = None
        self._phase = Phase.NEW
        self._ending = Ending(self, self._counter, self._timeout)
        process.on_fork(self._forget)
        try:
            if not read_only:
                self._saver = self._start_saver(interval, track, retention)
            for adapter in adapters:
                adapter.watch(self._counter.note, self._ending.cleanup)
        except BaseException:
            self._ending.release(sidecar_timeout=1)
            raise

    @property
    def stats(self) -> Stats:
        """What this rank's checkpoints have cost since the Checkpointer was made."""
        if self._saver:
            self._saver.schedule.count_metadata(self._saver.lane)
        return self._stats

    def restore(
        self,
        step: int | str | None = None,
        *,
        exclude: Iterable[str] = (),
        options: str | None = None,
    ) -> int:
        """Load the newest checkpoint, or that of a step or tag, in place. Returns its step.

        An empty store gives 0. Names in `exclude` are left as they are. Where the program's
        optimizer options differ from those the run began with, `options` says which hold:
        "stored" or "program".
        """
        self._phase.require("restore")
        request, saver = Request.of(self._state, step, exclude, options), self._saver
        if saver:
            saver.before_restore()
        rollback = self._ranks.lead(lambda: saver.lane.link.directives.rollback) if saver else None
        self._enter(Phase.RESTORING)
        restored = restore_run(
            *(self._store, self._state, self._ranks, self._scanner, request),
            init_from=self._init_from,
            cache=self._cache,
            rollback=rollback,
            writer=saver is not None,
            workload=os.environ.get(settings.WORKLOAD, "") if attachment.in_pod() else None,
        )
        self._counter.reset(restored.step)
        self._ending.origin_is_stored = restored.fork is not None
        self._enter(Phase.RESTORED)
        if saver:
            saver.after_restore(restored)
        return restored.step

    def step(self) -> None:
        """Count one finished step, and checkpoint if one is due."""
        saver = self._writing("step")
        if saver.step():
            termination.agreed = True
            log.info("SIGTERM: saving step %d", self._counter.steps)
            if termination.may_exit(self._registration):
                self._finish(sidecar_timeout=0)
                raise SystemExit(EXIT_CODE)
            saver.save()  # Another Checkpointer has yet to finish its step.

    def save(
        self, *, keep: bool = True, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> None:
        """Checkpoint this very step, and return once it is staged.

        If kept, it stays until it is released. But if `metrics` has the one that the run's
        retention ranks by, it stays only while it is among the best.
        """
        numbers, saver = parse_metrics(metrics), self._writing("save")
        at_risk, self._registration.at_risk = self._registration.at_risk, True
        try:  # Not even inside `evaluating` may SIGTERM cut a save short.
            saver.save(keep, numbers)
        finally:
            self._registration.at_risk = at_risk
        self._exit_if_asked()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A block between steps, which every rank enters, and whose time does not count as a hang.

        It checkpoints on entry if a step is unsaved, so SIGTERM inside it exits at once.
        """
        self._phase.require("evaluating")
        before, saver = self._phase, self._saver
        if saver is None or before is Phase.EVALUATING:
            yield
            return
        saved = saver.try_to_save()
        if self._ranks.any(lambda: termination.requested):
            termination.requested = True
        try:
            self._enter(Phase.EVALUATING)
            self._registration.at_risk = not saved
            self._exit_if_asked()
            yield
        finally:
            if self._phase is Phase.EVALUATING:
                self._enter(before)

    def wait(self) -> None:
        """Block until all that was captured is durable, or raise why it is not."""
        if self._saver:
            self._saver.wait()

    def close(self) -> None:
        """Save, if a step has passed since the last save, and wait until that is durable."""
        if not self._phase.ended:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if self._phase.ended:
            return
        if kind is None:
            self._close()
        elif isinstance(error, SystemExit) and self._may_save_at(error, traceback):
            self._close(all_leaving=True)
        else:  # This step may be half done, and the other ranks may be gone.
            self._abandon(ignore_errors=isinstance(error, SystemExit))

    def _start_saver(
        self, interval: Interval | None, track: str, retention: Retention | None
    ) -> Saver:
        store, state, ranks, scanner = self._store, self._state, self._ranks, self._scanner
        cleanup = self._ending.cleanup
        termination.watch(self._registration)
        cleanup.callback(termination.unwatch, self._registration)
        size = sum(adapter.size() for adapter in state.adapters.values())
        device = next((str(t.device) for t in plain_tensors(state) if t.is_cuda), "cpu")
        cache = self._cache
        folder = cache.claim(ranks.rank, cleanup) if cache else None
        attached = attachment.attach(store, size, device, ranks, self._timeout, folder)
        self._ending.attachment, lane = attached, attached.lane
        if cache:
            cache.begin(ranks.rank, lane.link.request.lanes)
        cleanup.callback(scanner.close)
        lane.before_resize = scanner.engines.unpin
        ranks.each(lambda: scanner.engines.prepare(state.adapters.values(), lane.memory))
        if track == "lookups":
            scanner.guide = Lookups(state.models(), ranks.count > 1, cleanup)
        schedule = Schedule(interval, lane.link.directives, self._stats)
        return Saver(
            store, state, ranks, scanner, self._counter, lane, schedule, retention, self._timeout
        )

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        self._registration.at_risk = phase not in (Phase.NEW, Phase.RESTORING)
        if phase.ended:
            self._stats, self._saver = self.stats, None
        elif self._saver:
            self._saver.lane.ring.words[Word.EVALUATING] = phase is Phase.EVALUATING
            termination.install()  # The program may have removed its own handler since.

    def _writing(self, call: str) -> Saver:
        self._phase.require(call)
        if self._saver is None:
            raise ConfigError("this Checkpointer was made with read_only=True, so it cannot write")
        if self._phase in (Phase.NEW, Phase.RESTORED):
            self._registration.at_risk = True
            self._saver.take_over()
            termination.watch(self._registration)
            self._enter(Phase.TRAINING)
        return self._saver

    def _may_save_at(self, exit_: SystemExit, traceback: TracebackType | None) -> bool:
        """True for a `sys.exit(0)` between steps, if all the other ranks are leaving too."""
        if exit_.code or not self._counter.between_steps or raised_by_signal_handler(traceback):
            return False
        try:
            self._ranks.meet(self._timeout)
        except DeltaDeckError:
            return False
        return True

    def _exit_if_asked(self) -> None:
        if termination.requested and not termination.at_risk:
            self._abandon(ignore_errors=True)
            raise SystemExit(EXIT_CODE)

    def _close(self, all_leaving: bool = False) -> None:
        writing = self._saver is not None
        self._finish(_SIDECAR_EXIT_SECONDS, all_leaving)
        if writing and termination.requested and not termination.watching:
            raise SystemExit(EXIT_CODE)

    def _finish(self, sidecar_timeout: float, all_leaving: bool = False) -> None:
        saver, ranks = self._saver, self._ranks
        self._registration.at_risk = True
        try:
            if not all_leaving:
                ranks.meet()
            if saver and self._phase is not Phase.RESTORING and saver.has_unsaved_step():
                saver.save()
            if saver:
                ranks.each(saver.drain)
            ranks.close()
        except BaseException:
            sidecar_timeout = 0  # It goes on trying by itself.
            raise
        finally:
            self._enter(Phase.CLOSED)
            self._ending.release(sidecar_timeout)

    def _abandon(self, ignore_errors: bool) -> None:
        self._enter(Phase.CLOSED)
        self._ending.abandon(ignore_errors)

    def _forget(self) -> None:
        self._ending.forget()
        self._enter(Phase.FORKED)
