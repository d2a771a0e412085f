"""Finds the rows that hold NaNs or infinities, in any floating-point type and without torch."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from deltadeck.store.backends.interface import Bytes
from deltadeck.store.format.geometry import DTYPES, DType

Kind = Literal["nan", "inf"]
KINDS: tuple[Kind, ...] = ("nan", "inf")
"""The worse kind comes first."""

_FLOATS = DTYPES | {"float8_e5m2": DType(1, 1, 0x7C)}
_NAN_BYTES = {
    "float8_e4m3fn": (0x7F, 0xFF),
    "float8_e4m3fnuz": (0x80,),
    "float8_e5m2fnuz": (0x80,),
    "float8_e8m0fnu": (0xFF,),
}
"""These types have no infinity, and only one or two patterns for a NaN."""


def nonfinite_rows(rows: Bytes, dtype: str, width: int) -> dict[Kind, NDArray[np.bool_]]:
    """For each kind of value that occurs, a flag for each row of `width` bytes that holds it."""
    _, size, infinity = _FLOATS[dtype]
    flags: dict[Kind, NDArray[np.bool_]] = {}
    if dtype in _NAN_BYTES:
        values = np.frombuffer(rows, np.uint8)
        flags["nan"] = (values == _NAN_BYTES[dtype][0]) | (values == _NAN_BYTES[dtype][-1])
    elif size:
        # As integers, +inf and the NaNs above it are the largest signed values, and their negatives
        # the largest unsigned. So finite rows need no temporary array, and bfloat16 needs no torch.
        values, sign = np.frombuffer(rows, f"<u{size}"), 1 << (8 * size - 1)
        if values.view(f"<i{size}").max() >= infinity or values.max() >= infinity | sign:
            magnitudes = values & (sign - 1)
            flags = {"nan": magnitudes > infinity, "inf": magnitudes == infinity}
    count = len(rows) // width
    found = {kind: bad.reshape(count, -1) for kind, bad in flags.items() if bad.any()}
    return {kind: np.asarray(bad.any(axis=1)) for kind, bad in found.items()}
