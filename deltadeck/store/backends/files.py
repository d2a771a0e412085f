"""The system calls by which a folder store moves bytes without copying them."""

import ctypes
import errno
import fcntl
import mmap
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

import psutil

from deltadeck.store.backends.interface import Bytes

_BLOCK = 4096
_DIRECT_BYTES = 256 << 10
"""A smaller object is as quick through the page cache, where its next reader then finds it."""
_MOST_BUFFERS = 1024
_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_NOT_DIRECT = errno.EINVAL, errno.EFAULT, errno.ENOTSUP
_PIECE_BYTES = 4 << 20
_spare_memory: list[mmap.mmap] = []
_PUNCH_HOLE = 3
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def write(file: FileIO, data: Bytes) -> None:
    """Write all of `data` at the file's position, past the page cache if that can be done."""
    start = file.tell()
    with memoryview(data) as view:
        if len(view) >= _DIRECT_BYTES:
            with _past_the_cache(file):
                file.write(view[: len(view) // _BLOCK * _BLOCK])
        write_buffered(file, view[file.tell() - start :])


def write_buffered(file: FileIO, data: Bytes) -> None:
    """Write all of `data` at the file's position, through the page cache."""
    with memoryview(data) as view:
        done = 0
        while done < len(view):
            done += file.write(view[done:])


def punch_hole(file: FileIO, offset: int, size: int) -> None:
    """Give some of a file's room back, if the file system can. Those bytes then read as zeros."""
    _fallocate(file.fileno(), _PUNCH_HOLE, offset, size)


def write_durably(file: FileIO, data: Bytes) -> None:
    """Write the end of a new file, and return once all its bytes are on the disk."""
    write(file, data)
    if file.tell():  # An empty file is only a name, which the folder's sync makes durable.
        os.fdatasync(file)


@contextmanager
def _past_the_cache(file: FileIO) -> Iterator[None]:
    """The block is cut short if the file system or an address does not allow `O_DIRECT`."""
    flags = fcntl.fcntl(file, fcntl.F_GETFL)
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, flags | os.O_DIRECT)
    except OSError as error:
        if error.errno not in _NOT_DIRECT:
            raise
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_DIRECT:
            raise
    fcntl.fcntl(file, fcntl.F_SETFL, flags)


def fill_once(file: FileIO, buffers: Sequence[memoryview]) -> bool:
    """As `fill`, for bytes that nobody will read again soon: they stay out of the page cache.

    Filling that cache takes several times the CPU time of the copy that is made here.
    """
    position, left = file.tell(), deque(buffer for buffer in buffers if len(buffer))
    stop = position + sum(map(len, left))
    if stop - position >= _DIRECT_BYTES:
        with _past_the_cache(file), _aligned_memory() as memory:
            while left:
                start = position - position % _BLOCK
                size = min(stop + -stop % _BLOCK - start, len(memory))
                data = memory[position - start : os.preadv(file.fileno(), [memory[:size]], start)]
                if not len(data):
                    return False
                while left and len(data):
                    count = min(len(left[0]), len(data))
                    left[0][:count], data, position = data[:count], data[count:], position + count
                    if len(rest := left.popleft()[count:]):
                        left.appendleft(rest)
        file.seek(position)
    return fill(file, list(left))


@contextmanager
def _aligned_memory() -> Iterator[memoryview]:
    try:
        memory = _spare_memory.pop()
    except IndexError:
        memory = mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE)
    try:
        yield memoryview(memory)
    finally:
        _spare_memory.append(memory)


def fill(file: FileIO, buffers: Sequence[memoryview]) -> bool:
    """Read into the buffers, in order. Return False if the file ends first."""
    for start in range(0, len(buffers), _MOST_BUFFERS):
        batch = buffers[start : start + _MOST_BUFFERS]
        filled = os.readv(file.fileno(), batch)
        for buffer in batch:  # A read may stop early, as it does at 2 GiB.
            while filled < len(buffer):
                if not (count := file.readinto(buffer[filled:])):
                    return False
                filled += count
            filled -= len(buffer)
    return True


@contextmanager
def open_folder(path: str | Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(descriptor: int) -> None:
    """Make the names in an open folder durable."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # SMB's answer: its server has changed the names already.
            raise


def is_local(folder: Path) -> bool:
    """True if a file in the folder stays readable through a mapping, whoever deletes it.

    On a network, a lost server or another host's delete would end the reader with SIGBUS.
    """
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kinds = (mounts[path] for path in (folder, *folder.parents) if path in mounts)
    return next(kinds, None) in _LOCAL
