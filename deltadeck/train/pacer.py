"""Runs one rank's checkpoints: decides with the others at which steps, and has them written."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from deltadeck.errors import DeltaDeckError, Superseded
from deltadeck.log import log
from deltadeck.staging.lane import Lane
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.capture.writer import Writer
from deltadeck.train.distributed.ranks import Ballot, LostTouch, OutOfStep, Ranks
from deltadeck.train.process import collector_paused
from deltadeck.train.schedule import Schedule
from deltadeck.train.termination import termination


class Pacer:
    def __init__(
        self,
        writer: Writer,
        scanner: DirtyScanner,
        lane: Lane,
        ranks: Ranks,
        schedule: Schedule,
        values: Callable[[], dict[str, Any]],
        saved_step: int,
    ) -> None:
        self._writer, self._scanner, self._lane, self._ranks = writer, scanner, lane, ranks
        self._schedule, self._values = schedule, values
        self.saved_step = saved_step
        self._agreed: Ballot = ranks.lead(self._ballot)
        self._keep_next = False
        self._vote_is_stale = False
        self._failure: str | None = None

    @property
    def precopying(self) -> bool:
        return self._writer.precopying

    @property
    def suspended(self) -> bool:
        return bool(self._agreed.suspend)

    def after_step(self, step: int) -> bool:
        """Do what is due at this step. True if the ranks have agreed to stop."""
        self._lane.check()
        if termination.agreed:  # Through another Checkpointer, whose votes fall on other steps.
            return True
        verdict = self._ranks.verdict(self._ballot)
        fresh = verdict is not None and not self._vote_is_stale
        if verdict is not None:
            if verdict.stopping:
                return True
            self._keep_next |= verdict.requests > self._agreed.requests
            self._agreed = verdict
        agreed = self._agreed
        if agreed.suspend and not self._keep_next:
            pass
        elif self._writer.precopying:
            if fresh and not agreed.busy:
                self.try_checkpoint(step, None)
            else:
                with self._training_on(), self._stalling():
                    self._writer.precopy()
        elif self._keep_next or (
            step != self.saved_step
            and (step % agreed.every_steps == 0 if agreed.every_steps else fresh and agreed.due)
        ):
            self.try_checkpoint(step, None)
        if self._ranks.cast(self._ballot):
            self._vote_is_stale = False
        return False

    def try_checkpoint(self, step: int, timeout: float | None) -> None:
        """Make a checkpoint that the program has not asked for, and whose failure it survives."""
        with self._training_on():
            self.checkpoint(step, False, timeout)

    def checkpoint(
        self,
        step: int,
        keep: bool,
        timeout: float | None,
        metrics: Mapping[str, float] | None = None,
    ) -> bool:
        """Try to capture this step, as `Writer.checkpoint` does."""
        self._vote_is_stale = True
        with self._stalling():
            keep = keep or self._keep_next
            written = self._writer.checkpoint(self._values, step, keep, timeout, metrics)
        if written:
            if self._failure:
                log.warning("checkpoints are being made again")
            self.saved_step, self._keep_next, self._failure = step, False, None
            schedule = self._schedule
            schedule.record(written, periodic=timeout is None)
            self._lane.link.tell(
                interval_seconds=schedule.expected_seconds,
                stall_seconds=schedule.stats.stall_seconds,
                dirty_ratio=written.size / max(written.state_size, 1),
                error=None,
            )
        return written is not None

    def _ballot(self) -> Ballot:
        busy = self._writer.precopying and not self._writer.caught_up()
        if self._ranks.rank:
            return Ballot(termination.requested, busy)
        schedule = self._schedule
        if schedule.follow(self._lane.link.directives):
            self._lane.link.tell(interval_seconds=schedule.expected_seconds)
        return Ballot(
            termination.requested,
            busy,
            schedule.due(),
            schedule.every_steps,
            schedule.suspended,
            schedule.requests,
        )

    @contextmanager
    def _training_on(self) -> Iterator[None]:
        """Turn a failure into a warning, unless no checkpoint has worked yet or none can again."""
        try:
            yield
        except (Superseded, OutOfStep, LostTouch):
            raise
        except Exception as error:
            if not self._schedule.stats.checkpoints:
                raise
            if _describe(error) != self._failure:
                self._failure = _describe(error)
                log.warning(
                    "a checkpoint failed, so step %d stays the last; training goes on, and the next"
                    " is tried when it is due: %s",
                    *(self.saved_step, self._failure),
                )
            self._schedule.restart()

    @contextmanager
    def _stalling(self) -> Iterator[None]:
        engines = self._scanner.engines
        # Waiting for the kernels that training has queued is no cost of ours.
        started = time.perf_counter() - engines.waited_seconds
        try:
            with collector_paused():
                yield
        except Exception as error:
            self._lane.link.tell(error=_describe(error))
            raise
        finally:
            self._schedule.charge(time.perf_counter() - engines.waited_seconds - started)


def _describe(error: Exception) -> str:
    return (str(error) if isinstance(error, DeltaDeckError) else repr(error))[:1000]
