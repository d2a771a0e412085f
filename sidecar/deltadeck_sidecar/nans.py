"""Spotting NaNs in rows on their way out, so that the last checkpoint before them is retained."""

import numpy as np

from deltadeck.store.format.geometry import DTYPES


def has_nan(rows: memoryview, dtype: str) -> bool:
    _, size, infinity = DTYPES[dtype]
    if not size:
        return False
    # As integers, positive NaNs are the largest signed values and negative ones the largest
    # unsigned. That needs no temporary array, and serves bfloat16, which NumPy lacks.
    negative_infinity = infinity | 1 << (8 * size - 1)
    return bool(
        np.frombuffer(rows, f"<i{size}").max() > infinity
        or np.frombuffer(rows, f"<u{size}").max() > negative_infinity
    )
