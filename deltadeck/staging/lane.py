"""The trainer's end of a lane: it fills slots and hands them over."""

import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import DeltaDeckError, StagingError, StoreError
from deltadeck.log import log
from deltadeck.staging import sizing
from deltadeck.staging.arena import PAGE, Ring, Slot, Word
from deltadeck.staging.link import Link
from deltadeck.store.backends import files
from deltadeck.store.catalog.timeline import superseded
from deltadeck.units import format_size


class _HandOver(NamedTuple):
    copies: Sequence[Callable[[], None]]
    """Fill the slots. They may be called again after a failure."""
    end: int


class Lane:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.before_resize: Callable[[], None] = lambda: None
        """Called before `memory` changes its length. Its start never moves."""
        grant = link.grant
        self._arena = os.fdopen(link.arena, "r+b", buffering=0)
        self._mapping = mmap.mmap(link.arena, grant.size, offset=grant.offset)
        self.ring = Ring(memoryview(self._mapping))
        self.ring.capacity = grant.allocated - PAGE
        self._growth = sizing.Growth(self.capacity, len(self.ring.data))
        self._touch(0)
        self._position = self._handed = self.ring.words[Word.HEAD]
        self._unpublished: deque[_HandOver] = deque()
        self._copier = ThreadPoolExecutor(1, "deltadeck-copy")
        self._copying: Future[None] | None = None
        self._copy_failed = False
        self._freeing: threading.Thread | None = None

    @property
    def capacity(self) -> int:
        return self.ring.capacity

    @property
    def memory(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.ring.data, np.uint8, self.capacity)

    @property
    def used(self) -> int:
        """Bytes handed over that are not yet durable."""
        return self.ring.used(self._handed)

    @property
    def largest_slot(self) -> int:
        """The size that no slot exceeds, so that one can be filled while another is uploaded."""
        return self.capacity // 2 // PAGE * PAGE

    def expect(self, delta: int) -> None:
        """Make room for a delta of this many bytes if the arena can grow, or give some back."""
        self.flush()
        capacity = self._growth.capacity_for(delta, self.capacity)
        if capacity > self.capacity or (capacity < self.capacity and not self.used):
            with suppress(OSError):  # With no memory to be had, the delta streams through.
                self._resize(capacity)
        lane_bytes = sizing.room_for(delta) + 2 * PAGE if delta > self.capacity else 0
        self.link.note(wanted_arena_bytes=lane_bytes * self.link.request.lanes)

    def fitting(self, sizes: Iterable[int]) -> int:
        return self.ring.fitting(self._position, sizes)

    def reserve(self, payload: int, note: bytes) -> Slot:
        self.check()
        slot = self.ring.write(self._position, payload, note)
        self._position = slot.end
        return slot

    def discard(self) -> None:
        """Give up the slots that an interrupted capture reserved and never filled."""
        self._position = self._handed

    def hand_over(self, copies: Sequence[Callable[[], None]] = ()) -> None:
        """Give the sidecar all reserved slots, as soon as `copies` have filled them."""
        waiting = bool(copies or self._unpublished)
        self._unpublished.append(_HandOver(copies, self._position))
        self._handed = self._position
        if waiting:
            self._copying = self._copier.submit(self._publish_in_background)
        else:
            self.flush()

    def flush(self) -> None:
        """Return once the sidecar has all that was handed over. A failed copy is tried again."""
        if self._copying:
            self._copying.result()
        self._publish()

    def try_flush(self) -> bool:
        with suppress(StagingError):
            self.flush()
        return not self._unpublished

    def wait_until(
        self, done: Callable[[], bool], timeout: float, ignore_errors: bool = True
    ) -> bool:
        """Wait while the sidecar makes progress. False after `timeout` seconds with none.

        Unless `ignore_errors`, give up as soon as the sidecar reports trouble.
        """
        self.flush()
        progress, since = None, time.monotonic()
        while True:
            self.link.news.clear()
            finished = done()
            self.check()
            if finished:
                return True
            if (now := self.used) != progress:
                progress, since = now, time.monotonic()
            if time.monotonic() - since > timeout or (self.link.error and not ignore_errors):
                return False
            self.link.news.wait(0.05)

    def drain(self, timeout: float, ignore_errors: bool = True) -> bool:
        """Wait, as `wait_until` does, for all that was handed over to be durable."""
        return self.wait_until(lambda: not self.used, timeout, ignore_errors)

    def check(self) -> None:
        words = self.ring.words
        if words[Word.SUPERSEDED] or words[Word.GENERATION] != self.link.grant.generation:
            raise superseded(self.link.request.uri)

    def stuck(self, timeout: float) -> DeltaDeckError:
        """Why waiting was in vain."""
        cause = self.link.error or "neither the sidecar nor the store answers"
        kind = StoreError if self.link.connected else StagingError
        return kind(f"nothing has been stored for {timeout:g} s: {cause}")

    def close(self) -> None:
        self._copier.shutdown()
        if self._freeing:
            self._freeing.join()
        self.link.close()
        self._arena.close()

    def forget(self) -> None:
        """Close this process's handles, in a forked child."""
        self.link.forget()
        self._arena.close()

    def _publish(self) -> None:
        while self._unpublished:
            copies, end = self._unpublished[0]
            try:
                for copy in copies:
                    copy()
            except Exception as cause:
                error = StagingError(f"cannot copy rows into the shared memory: {cause}")
                self._copy_failed = True
                self.link.tell(error=str(error)[:1000])
                raise error from cause
            self.ring.words[Word.HEAD] = end
            self._unpublished.popleft()
            if self._copy_failed:
                self._copy_failed = False
                self.link.note(error=None)
            self.link.tell()

    def _publish_in_background(self) -> None:
        if not self._copy_failed:
            try:
                self._publish()
            except StagingError as error:
                log.warning("the checkpoint is not stored yet, and is tried again: %s", error)

    def _resize(self, capacity: int) -> None:
        before = self.capacity
        if self._freeing:
            self._freeing.join()
        if capacity > before:  # Allocated first, so that a shortage is not a later SIGBUS.
            start = self.link.grant.offset + PAGE + before
            os.posix_fallocate(self._arena.fileno(), start, capacity - before)
        self.before_resize()
        self.ring.capacity = capacity
        if capacity > before:
            self._touch(before)
        else:
            hole = self._arena, self.link.grant.offset + PAGE + capacity, before - capacity
            # This takes a good part of a second for each GiB, which training need not wait for.
            self._freeing = threading.Thread(target=files.punch_hole, args=hole)
            self._freeing.start()
        log.debug("the arena now has %s", format_size(capacity))

    def _touch(self, start: int) -> None:
        """Map the pages now, so that no copy stalls on page faults."""
        self.memory[start::PAGE].max()
