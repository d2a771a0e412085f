"""The writing half of a Checkpointer. A read-only one has none."""

from collections.abc import Iterator, Mapping

import torch

from deltadeck.errors import StateError
from deltadeck.staging.arena import Word
from deltadeck.staging.lane import Lane
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import with_catalog
from deltadeck.store.format.policy import Retention
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.capture.writer import Writer
from deltadeck.train.counter import StepCounter
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.pacer import Pacer
from deltadeck.train.restore.policy import Restored
from deltadeck.train.schedule import Schedule
from deltadeck.train.state.training_state import State


class Saver:
    """Takes over the store at its first step or save, and again at the first after a restore."""

    def __init__(
        self,
        store: Store,
        state: State,
        ranks: Ranks,
        scanner: DirtyScanner,
        counter: StepCounter,
        lane: Lane,
        schedule: Schedule,
        retention: Retention | None,
        timeout: float,
    ) -> None:
        self._store, self._state, self._ranks, self._scanner = store, state, ranks, scanner
        self._counter, self._retention, self._timeout = counter, retention, timeout
        self.lane, self.schedule = lane, schedule
        self._restored: Restored | None = None
        self._pacer: Pacer | None = None
        self._has_written = False
        lane.link.tell(interval_seconds=schedule.expected_seconds)

    def before_restore(self) -> None:
        """End the timeline, once all that was captured of it is durable."""
        if self._pacer:
            self._ranks.each(self.drain)
        self._pacer = None

    def after_restore(self, restored: Restored) -> None:
        self._restored, ring = restored, self.lane.ring
        self.schedule.restart()
        ring.set_step(Word.STEP, restored.step)
        ring.set_step(Word.DURABLE_STEP, restored.step)
        self.lane.link.tell(restored_step=restored.step, restored_bytes=restored.read)

    def take_over(self) -> Pacer:
        """Become the store's writer, if this is not yet. Until then it has only looked."""
        if self._pacer is None:
            lane, ranks, scanner = self.lane, self._ranks, self._scanner
            writer = Writer(lane, ranks, scanner, ranks.lead(self._claim))
            values, origin = self._state.values, self._counter.origin
            self._pacer = Pacer(writer, scanner, lane, ranks, self.schedule, values, origin)
            self._counter.watch(plain_tensors(self._state))
            self._has_written = True
        return self._pacer

    def step(self) -> bool:
        """Count a step, and do what is due. True if the ranks have agreed to stop."""
        pacer, step = self.take_over(), self._counter.step()
        self.lane.ring.set_step(Word.STEP, step)
        return pacer.after_step(step)

    def save(self, keep: bool = False, metrics: Mapping[str, float] | None = None) -> None:
        if not self.take_over().checkpoint(self._settle(), keep, self._timeout, metrics):
            raise self.lane.stuck(self._timeout)
        self.lane.flush()

    def has_unsaved_step(self) -> bool:
        """False on all ranks if this has only looked, since saving would take over a live run."""
        if not self._has_written:
            return False
        saved = self._pacer.saved_step if self._pacer else self._counter.origin
        steps = self._settle()
        return self._ranks.any(lambda: steps != saved)

    def try_to_save(self) -> bool:
        """True if every rank has now staged its last step. A store that is down stops nothing."""
        counter, lane = self._counter, self.lane
        if self.has_unsaved_step():
            pacer = self.take_over()
            if not pacer.suspended:
                pacer.try_checkpoint(counter.steps, 0 if lane.link.error else self._timeout)
            if pacer.saved_step != counter.steps:
                return False
        return not self._ranks.any(lambda: counter.unsettled or not lane.try_flush())

    def wait(self) -> None:
        pacer = self._pacer
        # Ranks wait apart, and the middle of a step is no checkpoint; else a pre-copy closes now.
        if pacer and pacer.precopying and self._ranks.count == 1 and not self._counter.unsettled:
            self.save()
        self.drain()

    def drain(self) -> None:
        if not self.lane.drain(self._timeout):
            raise self.lane.stuck(self._timeout)

    def _claim(self) -> timeline.Claim:
        restored, store = self._restored, self._store
        if restored is None and with_catalog(store, lambda catalog: catalog.head):
            raise StateError(
                f"{store.uri} holds checkpoints; call restore() first, or use another store"
            )
        count, retention = self._ranks.count, self._retention
        if restored is None:
            return timeline.claim(store, None, count, retention, assumed=None)
        return timeline.claim(
            store, restored.fork, count, retention, restored.rollback, assumed=restored.head
        )

    def _settle(self) -> int:
        # A rank that holds no table does not see a fused optimizer step.
        counter = self._counter
        counter.unsettled = self._ranks.any(lambda: counter.unsettled)
        steps = counter.settle()
        self.lane.ring.set_step(Word.STEP, steps)
        return steps


def plain_tensors(state: State) -> Iterator[torch.Tensor]:
    """The bare tensors, and those of modules, that are of no subclass. It calls no `state_dict`."""
    found = [adapter.target for adapter in state.adapters.values()]
    for model in state.models():
        found += [*model.parameters(), *model.buffers()]
    return (tensor for tensor in found if type(tensor) in (torch.Tensor, torch.nn.Parameter))
