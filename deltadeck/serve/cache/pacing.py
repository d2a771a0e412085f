"""Makes a refresh leave the GIL to lookups most of the time.

Python's lock is not fair. A refresh lets go of it at each system call, but takes it back before a
waiting lookup has woken, and so could hold that lookup up for milliseconds.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from deltadeck.serve.cache.tiers import Tiers

_TURN_SECONDS, _REST_SECONDS = 0.00012, 0.001
_MOST_RESTS = 250
"""This bounds what pacing adds to a refresh, at about a quarter of a second."""


@contextmanager
def yielding_to_lookups(tiers: Tiers) -> Iterator[None]:
    """While lookups come, the calling thread runs the block in short turns, with rests between."""
    rests, turn_ends = _MOST_RESTS, time.perf_counter() + _TURN_SECONDS

    def pace(*_: object) -> None:
        nonlocal rests, turn_ends
        if time.perf_counter() < turn_ends:
            return
        if tiers.was_read or ((view := tiers.view) and view.readers):
            tiers.was_read, rests = False, rests - 1
            time.sleep(_REST_SECONDS)
        if not rests:
            sys.setprofile(None)
        turn_ends = time.perf_counter() + _TURN_SECONDS

    profiler = sys.getprofile()
    if tiers.was_read and profiler is None:
        sys.setprofile(pace)  # It is called at every call and return of this thread alone.
    try:
        yield
    finally:
        if profiler is None:
            sys.setprofile(None)
