"""States whose tensors are awkward to convert."""

import numpy as np
import torch

from deltadeck.store.format.geometry import BLOCK_BYTES


def noise(dtype, *shape):
    """Any bits, NaN payloads included."""
    size = torch.Size(shape).numel() * dtype.itemsize
    bits = np.random.default_rng(size).integers(2 if dtype is torch.bool else 256, size=size)
    if not size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(bits.astype(np.uint8)).view(dtype).view(shape)


def awkward():
    dtypes = (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.complex64)
    return {
        **{str(dtype).removeprefix("torch."): noise(dtype, 5, 3) for dtype in dtypes},
        "scalar": noise(torch.float64),
        "empty": noise(torch.float32, 0, 4),
        "größe": noise(torch.float16, 7),
        "long_rows": noise(torch.uint8, 2, 2, BLOCK_BYTES // 2 + 3),
    }
