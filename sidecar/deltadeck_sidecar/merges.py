"""Outside Kubernetes the sidecar stands in for the operator, and starts the merges itself."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from deltadeck_sidecar.watcher import Watcher

log = logging.getLogger("deltadeck.sidecar")

_NICENESS = 10
_MAX_PAUSE_SECONDS = 300.0


class Merges:
    """One at a time, at low priority, in a process of its own so that uploads keep their speed."""

    def __init__(self, watcher: Watcher, orphaned: Callable[[], bool]) -> None:
        self._watcher, self._orphaned = watcher, orphaned
        self._process: subprocess.Popen[bytes] | None = None
        self._pause, self._not_before = 1.0, 0.0

    def tend(self) -> None:
        if self._process is None:
            if self._watcher.status.merge_due and time.monotonic() >= self._not_before:
                self._start()
        elif (code := self._process.poll()) is not None:
            self._process = None
            self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS) if code else 1.0
            self._not_before = time.monotonic() + self._pause
            if code:
                log.warning("the merge failed; it is tried again in %.0f s", self._pause)
            self._watcher.ring_bell()

    def finish(self, timeout: float) -> None:
        """Give the running merge, and then a last one, this long. The next run resumes them."""
        deadline = time.monotonic() + timeout
        self._await(deadline)
        if self._may_wait(deadline) and self._watcher.look().merge_due:
            self._start()
            self._await(deadline)

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", "deltadeck_sidecar.merge_once"]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _NICENESS)

    def _may_wait(self, deadline: float) -> bool:
        return time.monotonic() < deadline and not self._orphaned()

    def _await(self, deadline: float) -> None:
        if self._process:
            while self._process.poll() is None and self._may_wait(deadline):
                time.sleep(0.01)
            self._process.kill()
            self._process.wait()
