"""The mirror's Numba kernel, which finds the rows that differ."""

import numpy as np
from numba import int64
from numpy.typing import NDArray

from deltadeck.fingerprint.intrinsics import load8, load64
from deltadeck.fingerprint.jit import kernel
from deltadeck.store.io.sinks import Matrix


@kernel("void(uint8[:, ::1], uint8[:, ::1], boolean[::1])")
def compare(old: Matrix, new: Matrix, differs: NDArray[np.bool_]) -> None:
    width = old.shape[1]
    for i in range(len(old)):
        a, b, done = int64(old.ctypes.data) + i * width, int64(new.ctypes.data) + i * width, 0
        while done + 8 <= width and load64(a + done) == load64(b + done):
            done += 8
        while done < width and load8(a + done) == load8(b + done):
            done += 1
        differs[i] = done < width
