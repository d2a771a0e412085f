"""Makes the tensors that a restore needs and the live state lacks."""

import math

import psutil
import torch

from deltadeck.errors import StateError
from deltadeck.train.restore.advice import Form
from deltadeck.train.state.pieces import (
    TORCH_DTYPES,
    new_memory,
)
from deltadeck.units import format_size


class MemoryBudget:
    """Makes tensors for stored tables, within the free memory: a record may claim any shape."""

    def __init__(self) -> None:
        self._left = psutil.virtual_memory().available + psutil.swap_memory().free

    def empty(self, name: str, stored: Form, device: torch.device | None = None) -> torch.Tensor:
        """An uninitialized tensor, on the CPU unless a device is given."""
        dtype = TORCH_DTYPES[stored.dtype]
        size = math.prod(stored.shape) * dtype.itemsize
        if device is None:
            if size > self._left:
                raise StateError(
                    f"{name} needs {format_size(size)}, and {format_size(self._left)} of"
                    " memory is left; restore in place, or on a larger machine"
                )
            self._left -= size
        try:
            return new_memory(torch.empty(stored.shape, dtype=dtype, device=device or "cpu"))
        except RuntimeError as error:
            raise StateError(f"cannot allocate {name}: {error}") from error
