"""How a tensor is cut: into rows of bytes, blocks of rows, and ranges of blocks.

The sizes of blocks and ranges are part of the format.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

BLOCK_BYTES = 4 << 20
RANGE_BLOCKS = 16
ID_BYTES = 4
_DENSE_SHARE = 0.96
_SMALL_BYTES = 8 << 10


class DType(NamedTuple):
    size: int
    float_size: int = 0
    """The width of each floating-point number in it, if NaNs are looked for."""
    infinity: int = 0
    """The bits of +inf: whatever is above them, the sign aside, is a NaN."""


_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
DTYPES = {
    **{f"{sign}int{8 * size}": DType(size) for sign in ("", "u") for size in (1, 2, 4, 8)},
    **{f"float8_{kind}": DType(1) for kind in _FLOAT8},
    "float4_e2m1fn_x2": DType(1),
    "bool": DType(1),
    "float16": DType(2, 2, 0x7C00),
    "bfloat16": DType(2, 2, 0x7F80),
    "float32": DType(4, 4, 0x7F80 << 16),
    "float64": DType(8, 8, 0x7FF0 << 48),
    "complex32": DType(4, 2, 0x7C00),
    "complex64": DType(8, 4, 0x7F80 << 16),
    "complex128": DType(16, 8, 0x7FF0 << 48),
}


class Box(NamedTuple):
    """A rectangle of a tensor, seen as a matrix of bytes."""

    row: int
    rows: int
    column: int
    width: int

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def block_rows(self) -> int:
        return BLOCK_BYTES // (self.width or 1)

    @property
    def range_rows(self) -> int:
        return self.block_rows * RANGE_BLOCKS

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows) if self.width else 0

    @property
    def ranges(self) -> int:
        return -(-self.blocks // RANGE_BLOCKS)

    def range(self, index: int) -> "Box":
        start = index * self.range_rows
        return self._replace(row=self.row + start, rows=min(self.range_rows, self.rows - start))

    def overlap(self, other: "Box") -> "Box":
        """What both cover. Its size is 0 if they do not meet."""
        row, column = max(self.row, other.row), max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        width = min(self.column + self.width, other.column + other.width) - column
        return Box(row, max(rows, 0), column, max(width, 0))


def row_dims(shape: Sequence[int], itemsize: int) -> int:
    """How many leading dimensions count rows: one, or more if a row would outgrow a block."""
    dims = 1
    while math.prod(shape[dims:]) * itemsize > BLOCK_BYTES:
        dims += 1
    return dims


def whole_box(shape: Sequence[int], itemsize: int) -> Box:
    dims = row_dims(shape, itemsize)
    return Box(0, math.prod(shape[:dims]), 0, math.prod(shape[dims:]) * itemsize)


def shard_box(
    shape: Sequence[int], itemsize: int, offsets: Sequence[int], sizes: Sequence[int]
) -> Box | None:
    """The box of a slice of a tensor, or None if that slice is no rectangle of its matrix."""
    dims = row_dims(shape, itemsize)
    if any(sizes[dim] != shape[dim] for dim in range(1, len(shape)) if dim != dims):
        return None
    row = offsets[0] * math.prod(shape[1:dims]) if shape else 0
    column = offsets[dims] * math.prod(shape[dims + 1 :]) if len(shape) > dims else 0
    width = math.prod(sizes[dims:]) * itemsize
    return Box(row, math.prod(sizes[:dims]), column * itemsize, width)


class Cut(NamedTuple):
    """`count` rows among a shard's rows `start` to `stop`, to be stored as one chunk."""

    start: int
    stop: int
    count: int  # type: ignore[assignment]
    sparse: bool


def cut_chunks(box: Box, counts: Iterable[tuple[int, int]], dense: bool = True) -> Iterator[Cut]:
    """The chunks for some rows, given as blocks in order, each with its number of those rows.

    If `dense` allows, a block goes whole when that is hardly larger than its rows with their ids.
    Other neighbours share a sparse chunk, up to the size of a block and never across a range.
    """
    block_rows, rows, width = box.block_rows, box.rows, box.width
    row_bytes = width + ID_BYTES
    first = last = gathered = 0  # The open sparse chunk: its rows, and how many of them it holds.
    for block, count in counts:
        if not count:
            continue
        start = block * block_rows
        stop = min(start + block_rows, rows)
        size = (stop - start) * width
        whole = dense and (size <= _SMALL_BYTES or count * row_bytes >= _DENSE_SHARE * size)
        if gathered and (
            whole
            or first // block_rows // RANGE_BLOCKS != block // RANGE_BLOCKS
            or (gathered + count) * row_bytes > BLOCK_BYTES
        ):
            yield Cut(first, last, gathered, True)
            gathered = 0
        if whole:
            yield Cut(start, stop, stop - start, False)
        else:
            first, last, gathered = first if gathered else start, stop, gathered + count
    if gathered:
        yield Cut(first, last, gathered, True)
