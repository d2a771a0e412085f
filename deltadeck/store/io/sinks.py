"""Where a reader puts rows."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from deltadeck.store.format.geometry import Box

Matrix = NDArray[np.uint8]
Index = slice | NDArray[np.int64]


class Sink(Protocol):
    """Holds one box of a table. Rows and columns count from that box's corner.

    The reader calls it from several threads, but never for the same rows at once.
    """

    box: Box

    def place(self, rows: slice) -> memoryview | None:
        """The memory of these whole rows, if the store may read straight into it."""

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        """Set some rows. `data` is valid only during the call."""


class ArraySink:
    def __init__(self, matrix: Matrix, box: Box) -> None:
        self.matrix, self.box = matrix, box

    def place(self, rows: slice) -> memoryview | None:
        part = self.matrix[rows]
        return part.reshape(-1).data if part.flags.c_contiguous else None

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        scatter(self.matrix[:, columns], rows, data)


def scatter(matrix: Matrix, rows: Index, data: Matrix) -> None:
    """Set some rows of a matrix."""
    target = as_items(matrix)
    if isinstance(rows, slice) or target.itemsize <= 16 or not target.flags.c_contiguous:
        target[rows] = as_items(data)
    else:  # A third faster for wide rows.
        target.put(rows, as_items(data))


def as_items(matrix: Matrix) -> NDArray[Any]:
    """A view with one item a row, which NumPy indexes several times faster."""
    return matrix.view(f"V{matrix.shape[1]}")[:, 0]
