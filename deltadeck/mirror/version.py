"""One checkpoint as the server holds it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from deltadeck.store.format.geometry import DTYPES, Box, row_dims, whole_box
from deltadeck.store.format.records import Checkpoint, Shard
from deltadeck.store.io.sinks import Matrix, as_items

Ids = NDArray[np.int64]


def box_of(shards: list[Shard]) -> Box:
    return whole_box(shards[0].shape, DTYPES[shards[0].dtype].size)


def take(matrix: Matrix, ids: Ids) -> Matrix:
    rows = np.empty((len(ids), matrix.shape[1]), np.uint8)
    np.take(as_items(matrix), ids, out=as_items(rows), mode="clip")
    return rows


@dataclass(eq=False)
class Table:
    """A tensor in a local file. It lasts from one checkpoint to the next, changed in place."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    offset: int
    matrix: Matrix

    @cached_property
    def array_dtype(self) -> np.dtype[Any]:
        """NumPy's type for it, or the integer of its size if there is none."""
        kind = getattr(np, self.dtype, None) or getattr(ml_dtypes, self.dtype, None)
        return np.dtype(kind or f"u{DTYPES[self.dtype].size}")

    @cached_property
    def has_rows(self) -> bool:
        """Whether ids can be looked up in it."""
        plain = self.shape and row_dims(self.shape, DTYPES[self.dtype].size) == 1
        return bool(plain and self.matrix.size)


class Patch(NamedTuple):
    """The rows of a table whose bytes changed, in order of their ids."""

    ids: Ids
    rows: Matrix

    def lay_on(self, matrix: Matrix) -> None:
        as_items(matrix)[self.ids] = as_items(self.rows)


@dataclass(eq=False)
class Version:
    checkpoint: Checkpoint
    nonce: str
    """Of its timeline. It tells a store from an earlier one in the same place."""
    tables: dict[str, Table]
    shards: dict[str, list[Shard]]
    patches: dict[str, Patch]
    """What the tables' files may still lack."""
