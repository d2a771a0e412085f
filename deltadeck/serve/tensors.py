"""Between the tiers' arrays and torch's tensors."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.mirror.version import Ids
from deltadeck.serve.cache import lookups

if TYPE_CHECKING:

    class ServedTensor(torch.Tensor):
        """A plain tensor with two more attributes."""

        step: int
        """The step of the one checkpoint that every row comes from."""
        defaulted: torch.Tensor | None
        """Which ids got the default vector. None if none did."""
else:
    ServedTensor = torch.Tensor


def as_served(tensor: Any, defaulted: torch.Tensor | None, step: int) -> ServedTensor:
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


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on a device. Going through pinned memory spares the host a wait for a GPU."""
    if tensor.is_cuda or device.type == "cpu":
        return tensor.to(device)
    with torch.cuda.device(device):
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def id_tensor(ids: Any, name: str) -> torch.Tensor:
    """As int64, on the device where they are."""
    if not isinstance(ids, torch.Tensor):
        return torch.from_numpy(lookups.as_ids(ids, name))
    if ids.numel() and (ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool):
        raise lookups.BadLookup(f"the ids for {name} are {ids.dtype}; give integers")
    return ids.to(torch.int64)


def id_array(ids: Any, name: str) -> Ids:
    if type(ids) is torch.Tensor and ids.dtype is torch.int64 and ids.is_cpu:
        return ids.numpy()
    return id_tensor(ids, name).cpu().numpy()


def weight_tensor(weights: Any, name: str) -> torch.Tensor:
    """As float32 or float64, on the device where they are."""
    if not isinstance(weights, torch.Tensor):
        try:
            weights = torch.from_numpy(np.array(weights, np.float64))
        except (ValueError, TypeError) as error:
            raise lookups.BadLookup(f"the weights for {name} are not numbers: {error}") from None
    tensor: torch.Tensor = weights.detach()
    return tensor if tensor.dtype is torch.float64 else tensor.float()
