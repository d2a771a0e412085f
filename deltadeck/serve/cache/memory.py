"""The memory of caches and indexes: private to the process, or shared with its workers."""

import ctypes
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltadeck.mirror import files
from deltadeck.mirror.journal import padded

_CLOSE_ON_EXEC = 1
_SLAB_BYTES = 4 << 20
"""Small arrays share a file of this size, since each mapping holds a descriptor."""


def address(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Memory:
    def __init__(self, shared: bool) -> None:
        self.shared = shared
        self._slab = np.empty(0, np.uint8)

    def zeros(self, size: int) -> NDArray[np.uint8]:
        """Bytes that begin at a cache line."""
        if not self.shared:
            memory = np.zeros(size + 64, np.uint8)
            return memory[-address(memory) % 64 :][:size]
        if size > _SLAB_BYTES // 16:
            return _shared(size)
        if size > len(self._slab):
            self._slab = _shared(_SLAB_BYTES)
        memory, self._slab = self._slab[:size], self._slab[padded(size) :]
        return memory


def _shared(size: int) -> NDArray[np.uint8]:
    # Through libc, since conda's Python lacks os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"deltadeck-cache", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    with os.fdopen(descriptor, "r+b") as file:
        file.truncate(size)
        return files.map_file(file)
