"""A journal is a file that holds, for one table after another, some rows and then their ids."""

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from deltadeck.mirror import files
from deltadeck.mirror.version import Ids, LocalTable, RowPatch
from deltadeck.store.io.sinks import Matrix


def padded(size: int) -> int:
    return size + -size % 64


def read_patch(data: NDArray[np.uint8], offset: int, count: int, width: int) -> RowPatch:
    ids = data[offset + padded(count * width) :][: count * 8].view(np.int64)
    return RowPatch(ids, data[offset:][: count * width].reshape(count, width))


class Journal:
    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self._file = name, file
        self.entries: dict[str, tuple[int, int]] = {}
        """The offset of each table's patch, and its number of rows."""
        self._ids: list[Ids] = []
        self._start = 0

    def add(self, ids: Ids, rows: Matrix) -> None:
        self._ids.append(ids)
        self._file.write(rows.data)

    def keep(self, table: str) -> None:
        """Make the rows that were added since the last `keep` or `drop` this table's patch."""
        if count := sum(map(len, self._ids)):
            self.entries[table] = self._start, count
            for data in (np.concatenate(self._ids).data, b""):
                self._file.write(bytes(-self._file.tell() % 64))
                self._file.write(data)
        self._ids, self._start = [], self._file.tell()

    def drop(self) -> None:
        self._ids = []
        self._file.seek(self._start)

    def patches(self, tables: dict[str, LocalTable]) -> dict[str, RowPatch]:
        self._file.flush()
        data = files.map_file(self._file)
        return {
            name: read_patch(data, *entry, tables[name].matrix.shape[1])
            for name, entry in self.entries.items()
        }
