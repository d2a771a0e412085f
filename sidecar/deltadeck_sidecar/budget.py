"""One limit on the bytes that all lanes are uploading at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

UPLOAD_BYTES = 128 << 20


class UploadBudget:
    """Bounds what a store's client can buffer, however many lanes there are."""

    def __init__(self, size: int = UPLOAD_BYTES) -> None:
        self._size = self._free = size
        self._freed = threading.Condition()
        self._queue = threading.Lock()
        """Held by the upload that is next, so that small ones cannot starve a large one."""

    @contextmanager
    def spending(self, size: int) -> Iterator[None]:
        size = min(size, self._size)
        with self._queue, self._freed:
            self._freed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._freed:
                self._free += size
                self._freed.notify()
