"""Running programs, and waiting for things, with failures that say what was seen."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Word = str | int | Path


class CommandError(Exception):
    """A program exited with an error. The message holds its output."""


def run(*command: Word, stdin: str = "", **options: Any) -> str:
    """The standard output of a command that must succeed."""
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, **options)
    if done.returncode:
        output = done.stdout[-4000:] + done.stderr[-4000:]
        raise CommandError(f"{' '.join(words)[-600:]} exited with {done.returncode}:\n{output}")
    return done.stdout


def wait_for[T](what: str, probe: Callable[[], T | None], seconds: float = 120) -> T:
    """The first true value of `probe`. A command that fails in it counts as "not yet"."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while True:
        seen: object
        try:
            if seen := probe():
                return seen
        except CommandError as error:
            seen = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}; last saw: {seen}")
        time.sleep(pause := min(2 * pause, 1))  # Each kubectl takes CPU from the cluster.
