"""Pages of memory, and advice about them that, unlike `mmap.madvise`, does not hold the GIL."""

import ctypes
import errno
import mmap

import numpy as np
from numpy.typing import NDArray

_POPULATE_READ, _POPULATE_WRITE = 22, 23
_HUGE_BYTES = 4 << 20
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def aligned(size: int) -> NDArray[np.uint8]:
    """New memory that starts a page, as a write past the page cache needs."""
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    return memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]


def populate(address: int, size: int, write: bool = False) -> bool:
    """Read part of a mapped file in. False if that fails, where touching it would be a SIGBUS."""
    if not write:  # What the page cache holds in these, it maps far sooner.
        prefer_huge_pages(address, size)
    # Linux before 5.14 does not know this advice, and then faults the pages in one by one.
    advice = _POPULATE_WRITE if write else _POPULATE_READ
    return _advise(address, size, advice) or ctypes.get_errno() == errno.EINVAL


def prefer_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be filled: most of that time would go to page faults."""
    if size >= _HUGE_BYTES:
        _advise(address, size, mmap.MADV_HUGEPAGE)


def _advise(address: int, size: int, advice: int) -> bool:
    start = address - address % mmap.PAGESIZE
    return bool(_madvise(start, address + size - start, advice) == 0)
