"""The trainer's end of a lane: it fills slots and hands them over."""

import mmap
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from deltadeck.errors import DeltaDeckError, StagingError, StoreError
from deltadeck.staging.arena import GENERATION, HEAD, STEP, SUPERSEDED, TAIL, Ring, Slot
from deltadeck.staging.link import Link
from deltadeck.store.catalog.timeline import superseded


class Lane:
    def __init__(self, link: Link) -> None:
        self.link = link
        # Populated now, so that no checkpoint stalls on page faults.
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        try:
            memory = mmap.mmap(link.arena, link.lease.size, flags, offset=link.lease.offset)
        finally:
            os.close(link.arena)
        self._ring = Ring(memoryview(memory))
        self.memory = np.frombuffer(self._ring.data, np.uint8)
        self.capacity = self._ring.capacity
        self._position = self._handed = self._ring.words[HEAD]
        self._copier = ThreadPoolExecutor(1, "deltadeck-copy")
        self._copying: Future[None] | None = None

    @property
    def used(self) -> int:
        """Bytes handed over that are not yet durable."""
        return self._handed - self._ring.words[TAIL]

    @property
    def largest_slot(self) -> int:
        """A slot up to this size fits an empty ring, wherever that wraps."""
        return self.capacity // 2

    def show_step(self, step: int) -> None:
        self._ring.words[STEP] = step + 1

    def fitting(self, sizes: Iterable[int]) -> int:
        return self._ring.fitting(self._position, sizes)

    def reserve(self, payload: int, note: bytes) -> Slot:
        self.check()
        slot = self._ring.write(self._position, payload, note)
        self._position = slot.end
        return slot

    def discard(self) -> None:
        """Give up the slots that an interrupted capture reserved and never filled."""
        self._position = self._handed

    def hand_over(self, copies: Sequence[Callable[[], None]] = ()) -> None:
        """Give the sidecar all reserved slots, as soon as `copies` have filled them."""
        before, position = self._copying, self._position
        self._handed = position

        def publish() -> None:
            if before:
                before.result()  # After a failed copy, nothing more may be published.
            for copy in copies:
                copy()
            self._ring.words[HEAD] = position
            self.link.tell()

        if copies or (before and not before.done()):
            self._copying = self._copier.submit(publish)
        else:
            publish()

    def flush(self) -> None:
        """Return once the sidecar has all that was handed over."""
        if self._copying:
            self._copying.result()

    def wait_until(
        self, done: Callable[[], bool], timeout: float, ignore_errors: bool = True
    ) -> bool:
        """Wait while the sidecar makes progress. False after `timeout` seconds with none.

        Unless `ignore_errors`, give up as soon as the sidecar reports trouble.
        """
        self.flush()
        used, since = self.used, time.monotonic()
        while True:
            self.link.news.clear()
            finished = done()
            self.check()
            if finished:
                return True
            if self.used != used:
                used, since = self.used, time.monotonic()
            elif time.monotonic() - since > timeout or (self.link.error and not ignore_errors):
                return False
            self.link.news.wait(0.05)

    def drain(self, timeout: float, ignore_errors: bool = True) -> bool:
        """Wait, as `wait_until` does, for all that was handed over to be durable."""
        return self.wait_until(lambda: not self.used, timeout, ignore_errors)

    def check(self) -> None:
        words = self._ring.words
        if words[SUPERSEDED] or words[GENERATION] != self.link.lease.generation:
            raise superseded(self.link.request.uri)

    def stuck(self, timeout: float) -> DeltaDeckError:
        """Why waiting was in vain."""
        cause = self.link.error or "neither the sidecar nor the store answers"
        kind = StoreError if self.link.connected else StagingError
        return kind(f"nothing has been stored for {timeout:g} s: {cause}")

    def close(self) -> None:
        self._copier.shutdown()
        self.link.close()
