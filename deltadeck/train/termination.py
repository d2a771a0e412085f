"""SIGTERM, which ends the process only once every open Checkpointer has saved."""

import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from deltadeck.log import log

EXIT_CODE = 128 + signal.SIGTERM


@dataclass(eq=False)
class Registration:
    """One open Checkpointer, as the signal's handler sees it."""

    at_risk: bool = False
    """True if exiting now could lose steps."""


class Termination:
    """Handles SIGTERM while a Checkpointer is open, unless the program has its own handler."""

    def __init__(self) -> None:
        self.requested = False
        """True once this process has been asked to stop."""
        self.agreed = False
        """True once all ranks know it. They learn it at the same point of the program."""
        self._open: list[Registration] = []
        """In the order in which the training loop steps them."""
        self._saved: dict[Registration, int] = {}
        """Those that have saved since the request, each with how many had when it last did."""

    def install(self) -> None:
        if _is_main() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._handle)

    def watch(self, registration: Registration) -> None:
        """Count a Checkpointer as open, and as the one that steps last."""
        self.install()
        self._open = [*(other for other in self._open if other is not registration), registration]

    def unwatch(self, registration: Registration) -> None:
        self._open = [other for other in self._open if other is not registration]
        self._uninstall_if_unused()

    @property
    def watching(self) -> bool:
        return bool(self._open)

    @property
    def at_risk(self) -> bool:
        return any(registration.at_risk for registration in self._open)

    def request(self) -> None:
        """Act, from any thread, as if SIGTERM had come."""
        if callable(signal.getsignal(signal.SIGTERM)):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        else:
            self._defer()

    def may_exit(self, registration: Registration) -> bool:
        """Note that a Checkpointer has saved its step. True if no other is worth waiting for.

        That is so at the end of a round in which all have saved, or if the others do not step.
        """
        saved = self._saved
        no_news = saved.get(registration) == len(saved)
        saved[registration] = len(saved.keys() | {registration})
        return no_news or (self._open[-1] is registration and saved.keys() >= set(self._open))

    def reset(self) -> None:
        self.requested = self.agreed = False
        self._open, self._saved = [], {}
        self._uninstall_if_unused()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.requested and self._open:  # A second signal must not cut the last save short.
            return
        if self.at_risk:
            self._defer()
            return
        self.requested = True
        _announce("SIGTERM: exiting, since no step is unsaved")
        raise SystemExit(EXIT_CODE)

    def _defer(self) -> None:
        self.requested = True
        _announce("SIGTERM: saving and exiting at the next step(), evaluating() or close()")

    def _uninstall_if_unused(self) -> None:
        if not self._open and _is_main() and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _announce(message: str) -> None:
    with suppress(RuntimeError):  # The signal may have interrupted a write to the same stream.
        log.warning("%s", message)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


termination = Termination()
os.register_at_fork(after_in_child=termination.reset)
