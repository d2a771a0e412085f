"""Keeps the server at one checkpoint for as long as someone needs that."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Many may pin at once, and a pin may be nested. A waiting switch goes before new pins."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pins: Counter[int] = Counter()
        self._switching = False

    def pinned_here(self) -> bool:
        return threading.get_ident() in self._pins

    @contextmanager
    def pin(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: me in self._pins or not self._switching)
            self._pins[me] += 1
        try:
            yield
        finally:
            with self._changed:
                self._pins -= Counter([me])
                self._changed.notify_all()

    @contextmanager
    def switch(self) -> Iterator[None]:
        with self._changed:
            self._switching = True
            try:
                self._changed.wait_for(lambda: not self._pins)
                yield
            finally:
                self._switching = False
                self._changed.notify_all()
