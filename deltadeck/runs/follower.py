"""Takes every checkpoint of a run in turn, and holds those still to come against retention."""

import threading
import time
from collections.abc import Callable, Generator
from itertools import takewhile
from typing import cast

import tenacity

from deltadeck.errors import ConfigError, DeltaDeckError, StoreError
from deltadeck.log import log
from deltadeck.runs.info import CheckpointInfo, describe
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog import labels
from deltadeck.store.catalog.catalog import Catalog, one_for_each_step, with_catalog
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import NOWHERE

_RENEWAL_SECONDS = 60.0
_LONGEST_HOLD_SECONDS = 366 * 86400


class Follower:
    def __init__(self, store: Store, name: str, hold: float) -> None:
        labels.check_name(name, "follower")
        if not 1 <= hold <= _LONGEST_HOLD_SECONDS:
            raise ConfigError(f"hold is {hold:g} s; give a duration from one second to a year")
        self._store, self._name, self._hold = store, name, hold
        self._stopped = threading.Event()
        self._done: tuple[Point, int] | None = None
        """The point and step of the checkpoint that this process finished last."""

    def start(self, poll: float, timeout: float) -> Generator[CheckpointInfo, None, None]:
        """Begin to hold at once, and renew that until the generator is closed or dropped."""
        if poll <= 0:
            raise ConfigError('poll is 0; give a duration such as "2s"')
        checkpoints = self._run(poll, timeout)
        next(checkpoints)
        return cast(Generator[CheckpointInfo, None, None], checkpoints)

    def _run(self, poll: float, timeout: float) -> Generator[CheckpointInfo | None, None, None]:
        self._store.prepare()  # An evaluator may well start before its trainer.
        self._catalog = self._renew()
        threading.Thread(target=self._keep_holding, name="deltadeck-follow", daemon=True).start()
        try:
            yield None
            deadline = time.monotonic() + timeout
            while True:
                if found := self._retry(poll, lambda: self._look(self._next)):
                    point, info = found
                    nonce = self._catalog.nonce(point)
                    yield info
                    self._retry(poll, self._finish, point, nonce)
                    self._done, deadline = (point, info.step), time.monotonic() + timeout
                elif (left := deadline - time.monotonic()) > 0:
                    time.sleep(min(poll, left))
                else:
                    return
        finally:
            self._stopped.set()

    def _look[Result](self, action: Callable[[Catalog], Result]) -> Result:
        def remember(catalog: Catalog) -> Result:
            self._catalog = catalog
            return action(catalog)

        return with_catalog(self._store, remember, self._catalog)

    def _next(self, catalog: Catalog) -> tuple[Point, CheckpointInfo] | None:
        """The first checkpoint after the stored place. A step that was saved twice comes once."""
        stored = catalog.followers.get(self._name)
        place = stored.place if stored else NOWHERE
        if not catalog.head or catalog.head <= place:
            return None
        later = catalog.those(lambda point: point > place and catalog.in_lineage(point))
        last_step = self._step_at(catalog, place)
        new = [checkpoint for checkpoint in later if checkpoint.step != last_step]
        if not new:
            return None
        if place != NOWHERE and (missed := later[0].point.seq - place.seq - 1) > 0:
            log.warning(
                "follower %s was away for longer than its hold, so %d checkpoint(s) before step %d"
                " are gone",
                *(self._name, missed, new[0].step),
            )
        [checkpoint] = one_for_each_step(takewhile(lambda c: c.step == new[0].step, new))
        return checkpoint.point, describe(catalog, [checkpoint])[0]

    def _step_at(self, catalog: Catalog, place: Point) -> int | None:
        """The step of the place, if the run still descends from it and that is known."""
        if not catalog.in_lineage(place):
            return None
        if self._done and self._done[0] == place:
            return self._done[1]
        return next((checkpoint.step for checkpoint in catalog.those(place.__eq__)), None)

    def _finish(self, point: Point, nonce: str) -> None:
        # In a store that was made anew meanwhile, the same point is another checkpoint.
        same = self._look(lambda catalog: catalog.nonce(point)) == nonce
        self._renew(point if same else None)

    def _renew(self, place: Point | None = None) -> Catalog:
        return labels.follow(self._store, self._name, place, self._hold)

    def _keep_holding(self) -> None:
        """Runs in a thread, so that the hold outlasts a consumer's slow work on one checkpoint."""
        while not self._stopped.wait(min(self._hold / 4, _RENEWAL_SECONDS)):
            try:
                self._renew()
            except DeltaDeckError as error:
                log.warning("follower %s cannot renew its hold: %s", self._name, error)

    def _retry[Result](
        self, pause: float, action: Callable[..., Result], *arguments: object
    ) -> Result:
        """A follower is for ever, so it waits for a store that is down."""

        def report(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                log.warning("follower %s keeps trying: %s", self._name, state.outcome.exception())

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StoreError),
            wait=tenacity.wait_fixed(pause),
            before_sleep=report,
        )(action, *arguments)
