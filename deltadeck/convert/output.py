"""The file that an export writes: past the page cache, and while the next rows are read."""

import io
import mmap
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from deltadeck.store.backends import files

_BUFFER_BYTES = 16 << 20


class Output(io.RawIOBase):
    """Fills one aligned buffer while a thread writes the other. It cannot seek."""

    def __init__(self, file: io.FileIO, pool: ThreadPoolExecutor) -> None:
        self._file, self._pool = file, pool
        self._filling, self._spare = (
            np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES), np.uint8) for _ in range(2)
        )
        self._position = 0
        self._writing: Future[None] | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        rest = whole = np.frombuffer(data, np.uint8)
        while len(rest):
            start = self._position % _BUFFER_BYTES
            count = min(len(rest), _BUFFER_BYTES - start)
            self._filling[start : start + count], rest = rest[:count], rest[count:]
            self._position += count
            if start + count == _BUFFER_BYTES:
                self._wait()
                self._writing = self._pool.submit(files.write, self._file, self._filling.data)
                self._filling, self._spare = self._spare, self._filling
        return len(whole)

    def finish(self) -> None:
        self._wait()
        files.write_durably(self._file, self._filling[: self._position % _BUFFER_BYTES].data)

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()


@contextmanager
def writing(path: Path) -> Iterator[Output]:
    """Yield a new file, which is durable when the block has ended."""
    with io.FileIO(path, "x") as file, ThreadPoolExecutor(1, "deltadeck-export") as pool:
        yield (output := Output(file, pool))
        output.finish()
