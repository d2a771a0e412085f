"""Advice to the kernel about pages of memory. Unlike `mmap.madvise`, it does not hold the GIL."""

import ctypes
import errno
import mmap

_POPULATE_READ = 22
_HUGE_BYTES = 4 << 20
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def populate(address: int, size: int) -> bool:
    """Read part of a mapped file in. False if that fails, where touching it would be a SIGBUS."""
    # Linux before 5.14 does not know this advice, and then faults the pages in one by one.
    return _advise(address, size, _POPULATE_READ) or ctypes.get_errno() == errno.EINVAL


def prefer_huge_pages(address: int, size: int) -> None:
    """For new memory that is about to be filled: most of that time would go to page faults."""
    if size >= _HUGE_BYTES:
        _advise(address, size, mmap.MADV_HUGEPAGE)


def _advise(address: int, size: int, advice: int) -> bool:
    start = address - address % mmap.PAGESIZE
    return bool(_madvise(start, address + size - start, advice) == 0)
