"""Between the tiers' arrays and torch's tensors."""

from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray

from deltadeck.serve.cache import lookups

_CPU = torch.device("cpu")

if TYPE_CHECKING:

    class Rows(torch.Tensor):
        """A plain tensor with two more attributes."""

        step: int
        """Of the one checkpoint that every row comes from."""
        defaulted: torch.Tensor | None
        """Which ids got the default vector. None if none did."""
else:
    Rows = torch.Tensor


def as_rows(tensor: Any, defaulted: torch.Tensor | None, step: int) -> Rows:
    tensor.step, tensor.defaulted = step, defaulted
    return tensor  # type: ignore[no-any-return]


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def from_array(array: NDArray[Any]) -> torch.Tensor:
    """The same memory, in a type that NumPy may know only through ml_dtypes."""
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype.name))


def host_ids(ids: Any, name: str) -> torch.Tensor:
    """As contiguous int64 on the CPU."""
    if type(ids) is torch.Tensor and ids.dtype is torch.int64 and ids.is_cpu:
        return ids.contiguous()
    return device_ids(ids, name, _CPU).contiguous()


def device_ids(ids: Any, name: str, device: torch.device) -> torch.Tensor:
    if not isinstance(ids, torch.Tensor):
        return torch.from_numpy(lookups.as_ids(ids, name)).to(device)
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
        raise lookups.BadLookup(f"the ids for {name} are {ids.dtype}; give integers")
    return ids.to(device, torch.int64)
