"""One checkpoint as a mirror holds it: tables in local files, and the rows that they still lack."""

import secrets
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from deltadeck.store.format.geometry import DTYPES, row_dims, whole_box
from deltadeck.store.format.records import Checkpoint, Shard
from deltadeck.store.io.sinks import Matrix, as_items, scatter

Ids = NDArray[np.int64]


def take(matrix: Matrix, ids: Ids) -> Matrix:
    rows = np.empty((len(ids), matrix.shape[1]), np.uint8)
    np.take(as_items(matrix), ids, out=as_items(rows), mode="clip")
    return rows


@dataclass(eq=False)
class LocalTable:
    """A tensor in a local file. It lasts from one checkpoint to the next, changed in place."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int
    room: NDArray[np.uint8]
    """Its bytes in the file, and after them those that it may grow into."""
    identity: int = field(default_factory=lambda: secrets.randbits(64))
    """A table that has grown or shrunk is a new object with the same identity."""

    @cached_property
    def matrix(self) -> Matrix:
        box = whole_box(self.shape, DTYPES[self.dtype].size)
        return self.room[: box.size].reshape(box.rows, box.width)

    @cached_property
    def array_dtype(self) -> np.dtype[Any]:
        """NumPy's type for its elements, or the integer of their size if there is none."""
        kind = getattr(np, self.dtype, None) or getattr(ml_dtypes, self.dtype, None)
        return np.dtype(kind or f"u{DTYPES[self.dtype].size}")

    @cached_property
    def has_rows(self) -> bool:
        """True if the rows of `matrix` are the tensor's own, so that ids can be looked up."""
        plain = self.shape and row_dims(self.shape, DTYPES[self.dtype].size) == 1
        return bool(plain and self.matrix.size)

    @property
    def capacity(self) -> int:
        """How many rows fit its room."""
        return len(self.room) // (self.matrix.shape[1] or 1)


class RowPatch(NamedTuple):
    """New bytes for some rows of a table, in order of their ids."""

    ids: Ids
    rows: Matrix

    def lay_on(self, matrix: Matrix) -> None:
        scatter(matrix, self.ids, self.rows)

    def between(self, start: int, stop: int) -> "RowPatch":
        part = slice(*self.ids.searchsorted((start, stop)))
        return RowPatch(self.ids[part], self.rows[part])


class Undo(NamedTuple):
    """The rows that one update replaced in a table, and the table's digests before it."""

    digests: list[int]
    patch: RowPatch


@dataclass(eq=False)
class Version:
    checkpoint: Checkpoint
    nonce: str
    """It tells the store from an earlier one in the same place."""
    tables: dict[str, LocalTable]
    shards: dict[str, list[Shard]]
    patches: dict[str, RowPatch] = field(default_factory=dict)
    """The rows that the tables' files may still lack."""
    journal: tuple[str, dict[str, tuple[int, int]]] | None = None
    """The file that holds the patches, with the offset and the number of rows of each."""
    undo: dict[str, list[Undo]] = field(default_factory=dict)
    """What leads back from each table to its last few states, newest first."""

    def settle(self) -> None:
        """Write the patches to the tables' files."""
        for name, patch in self.patches.items():
            patch.lay_on(self.tables[name].matrix)
        self.patches = {}
