"""What happens to the whole process: forks and garbage collection."""

import gc
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_fork_callbacks: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


@contextmanager
def collector_paused() -> Iterator[None]:
    """The short-lived objects of a thousand tables would set off a full collection."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def on_fork(method: Any) -> None:
    """Call a method in each forked child, for as long as its object lives."""
    _fork_callbacks[method.__self__] = method.__func__


def _after_fork() -> None:
    for owner, callback in list(_fork_callbacks.items()):
        callback(owner)


os.register_at_fork(after_in_child=_after_fork)
