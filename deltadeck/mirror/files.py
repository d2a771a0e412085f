"""Files that are mapped into memory, and how to open one again when it has no name."""

import mmap
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Handle(NamedTuple):
    """Names one mapping, to its own process and to others."""

    pid: int
    device: int
    inode: int
    token: int
    """Tells it from other mappings of the file, and from those of a later file with its inode."""


class MappedFile(mmap.mmap):
    handle: Handle

    def bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self, np.uint8)


def map_file(file: BinaryIO) -> NDArray[np.uint8]:
    """All of a file's bytes. They stay valid when the file is closed or removed."""
    status = os.fstat(file.fileno())
    if not status.st_size:
        return np.empty(0, np.uint8)
    mapped = MappedFile(file.fileno(), 0)
    mapped.handle = Handle(os.getpid(), status.st_dev, status.st_ino, secrets.randbits(64))
    return mapped.bytes()


def allocate(file: BinaryIO, size: int) -> NDArray[np.uint8]:
    """Map a file with at least this many bytes."""
    if size:  # Up front, so that a full disk is an error and not SIGBUS.
        os.posix_fallocate(file.fileno(), 0, size)
    return map_file(file)


def file_of(array: NDArray[Any]) -> MappedFile | None:
    """The mapping that an array is a view of, if it is one."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


def reopen(handle: Handle) -> BinaryIO:
    """Open a mapped file through the descriptor that its mapping holds."""
    wanted = handle.device, handle.inode
    for path in Path(f"/proc/{handle.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # Other descriptors come and go meanwhile.
            if ((status := path.stat()).st_dev, status.st_ino) == wanted:
                return path.open("r+b")
    raise FileNotFoundError(f"process {handle.pid} no longer maps inode {handle.inode}")


def expect_random_reads(array: NDArray[Any]) -> None:
    """From now on a page fault reads one page, and not the pages after it too."""
    if (mapped := file_of(array)) is not None:
        mapped.madvise(mmap.MADV_RANDOM)
