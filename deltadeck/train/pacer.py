"""Runs one rank's checkpoints: decides with the others at which steps, and has them written."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from deltadeck.errors import DeltaDeckError
from deltadeck.staging.lane import Lane
from deltadeck.train.capture.writer import Writer
from deltadeck.train.distributed.ranks import Ballot, Ranks
from deltadeck.train.process import collector_paused, termination
from deltadeck.train.schedule import Schedule


class Pacer:
    def __init__(
        self,
        writer: Writer,
        lane: Lane,
        ranks: Ranks,
        schedule: Schedule,
        values: Callable[[], dict[str, Any]],
        saved_step: int,
    ) -> None:
        self._writer, self._lane, self._ranks = writer, lane, ranks
        self._schedule, self._values = schedule, values
        self.saved_step = saved_step
        self._agreed: Ballot = ranks.lead(self._ballot)
        self._keep_next = False
        self._vote_is_stale = False

    @property
    def precopying(self) -> bool:
        return self._writer.precopying

    def after_step(self, step: int) -> bool:
        """Do what is due at this step. True if the ranks have agreed to stop."""
        self._lane.check()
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
                self.checkpoint(step, self._keep_next, None)
            else:
                with self._stalling():
                    self._writer.precopy()
        elif self._keep_next or (
            step != self.saved_step
            and (step % agreed.every_steps == 0 if agreed.every_steps else fresh and agreed.due)
        ):
            self.checkpoint(step, self._keep_next, None)
        if self._ranks.cast(self._ballot):
            self._vote_is_stale = False
        return False

    def checkpoint(self, step: int, keep: bool, timeout: float | None) -> bool:
        """Try to capture this step, as `Writer.checkpoint` does."""
        self._vote_is_stale = True
        with self._stalling():
            written = self._writer.checkpoint(self._values, step, keep or self._keep_next, timeout)
        if written:
            self.saved_step, self._keep_next = step, False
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
    def _stalling(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            with collector_paused():
                yield
        except DeltaDeckError as error:
            self._lane.link.tell(error=str(error)[:1000])
            raise
        finally:
            self._schedule.charge(time.perf_counter() - started)
