"""The end of a Checkpointer: whether an exit may still save, and saying what is stored."""

import multiprocessing.util
import signal
import threading
import time
import traceback
from contextlib import ExitStack
from types import FrameType, TracebackType

from deltadeck.errors import DeltaDeckError
from deltadeck.log import log
from deltadeck.staging.arena import Word
from deltadeck.train.attachment import Attachment
from deltadeck.train.counter import StepCounter

_BEFORE_CHILDREN_END = 20
"""A priority among the finalizers of `multiprocessing`."""


class Ending:
    """Lets go of what a Checkpointer holds, also if that is dropped or the process exits first."""

    def __init__(self, owner: object, counter: StepCounter, timeout: float) -> None:
        self.cleanup = ExitStack()
        self.attachment: Attachment | None = None
        self.origin_is_stored = True
        """False if the step that was restored is of another store."""
        self._counter, self._timeout = counter, timeout
        # Unlike `atexit` and `weakref.finalize`, this also runs when a forked worker ends.
        self._finalizer = multiprocessing.util.Finalize(
            owner, self._not_closed, exitpriority=_BEFORE_CHILDREN_END
        )

    def abandon(self, ignore_errors: bool) -> None:
        """Save nothing new, but wait for what is staged. As PID 1 we take the sidecar with us."""
        try:
            lane = self.attachment and self.attachment.lane
            if lane and not lane.drain(self._timeout, ignore_errors):
                cause = lane.link.error or "the store does not answer"
                log.warning("the last checkpoint is not stored yet: %s", cause)
        except DeltaDeckError as failure:
            log.warning("the last checkpoint was not stored: %s", failure)
        finally:
            self.release(sidecar_timeout=1)

    def release(self, sidecar_timeout: float) -> None:
        self._finalizer.cancel()
        self._say_what_is_stored()
        self._close(sidecar_timeout)
        self.attachment = None  # The arena's memory goes with its last mapping.

    def forget(self) -> None:
        """In a forked child, close only the handles that would hide the parent's death."""
        self._finalizer.cancel()
        if self.attachment:
            self.attachment.lane.forget()

    def _close(self, sidecar_timeout: float) -> None:
        self.cleanup.close()
        if self.attachment:
            self.attachment.close(sidecar_timeout)

    def _not_closed(self) -> None:
        lane = self.attachment and self.attachment.lane
        if not lane or not lane.used:
            self.release(sidecar_timeout=0)
        elif multiprocessing.util.is_exiting():
            self.abandon(ignore_errors=True)
        else:
            # Garbage collection must not block. The process waits for this thread before it ends.
            self._close(sidecar_timeout=0)
            threading.Thread(target=self._await_upload, name="deltadeck-end", daemon=False).start()

    def _await_upload(self) -> None:
        assert self.attachment
        lane, progress, since = self.attachment.lane, None, time.monotonic()
        while (used := lane.used) and time.monotonic() - since < self._timeout:
            if used != progress:
                progress, since = used, time.monotonic()
            time.sleep(0.05)
        self._say_what_is_stored()

    def _say_what_is_stored(self) -> None:
        if self.attachment is None:
            return
        lane, steps = self.attachment.lane, self._counter.steps + self._counter.unsettled
        request, stored = lane.link.request, lane.ring.step(Word.DURABLE_STEP)
        if steps == (stored or 0) or lane.ring.words[Word.GENERATION] != request.generation:
            return
        if stored == self._counter.origin and not self.origin_is_stored:
            stored = None
        whose = f"rank {request.rank}'s part of " if request.ranks > 1 else ""
        fact = f"{whose}step {stored} is stored" if stored else "no step is stored"
        log.warning("ending at step %d, which is not saved; %s in %s", steps, fact, request.uri)


def raised_by_signal_handler(trace: TracebackType | None) -> bool:
    """True if an exception may have come from a signal's handler, and so at any point of a step.

    A handler is known by its code, or by being given the frame that it interrupted.
    """
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(handler, "__code__", None) for handler in handlers}
    caller: FrameType | None = None
    for frame, _ in traceback.walk_tb(trace):
        values = list(frame.f_locals.values())
        values += [item for value in values if type(value) is tuple for item in value]
        if frame.f_code in codes or (caller and any(value is caller for value in values)):
            return True
        caller = frame
    return False
