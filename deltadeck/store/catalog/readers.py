"""A slow reader leaves a marker in the catalog, so that merges do not delete what it is reading."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from deltadeck.errors import DeltaDeckError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint

QUICK_SECONDS = 2.0
"""A read that is over this soon leaves no marker."""
HOLD_SECONDS = 600
"""A marker counts for this long, so one that a killed reader left does little harm."""
_RENEWAL_SECONDS = 60.0


def reading(store: Store, checkpoint: Checkpoint, version: int) -> AbstractContextManager[None]:
    """Hold a checkpoint's objects during a block. `version` is that of the catalog it came from."""
    return holding(store, lambda: (checkpoint.point, version))


@contextmanager
def holding(store: Store, target: Callable[[], tuple[Point, int] | None]) -> Iterator[None]:
    """As `reading`, for a block that finds out only as it goes which checkpoint it reads."""
    done, markers = threading.Event(), list[str]()

    def renew() -> None:
        pause = QUICK_SECONDS
        while not done.wait(pause):
            if held := target():
                pause = _RENEWAL_SECONDS
                with suppress(DeltaDeckError):  # A reader may have no right to write.
                    key = keys.reader(*held, int(time.time()) + HOLD_SECONDS)
                    store.put(key, b"")
                    markers.append(key)
                    store.delete(markers[-2:-1])

    thread = threading.Thread(target=renew, name="deltadeck-hold", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with suppress(DeltaDeckError):
            if markers:
                store.delete(markers[-1:])
