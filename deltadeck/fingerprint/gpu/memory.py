"""Where fingerprints and flags live: in the GPU's memory, or beside a table that is in UVM."""

import weakref
from collections import defaultdict

import torch


def is_uvm(tensor: torch.Tensor) -> bool:
    """Whether FBGEMM keeps this CUDA tensor in host memory."""
    operators = torch.ops.fbgemm
    return (
        tensor.is_cuda and hasattr(operators, "is_uvm_tensor") and operators.is_uvm_tensor(tensor)
    )


def allocate(size: int, device: torch.device, uvm: bool = False) -> torch.Tensor:
    """Bytes that kernels on `device` can use. Their content is undefined."""
    with torch.inference_mode(False):  # Or steps outside inference mode could not write to them.
        if not uvm:
            return torch.empty(size, dtype=torch.uint8, device=device)
        like = torch.empty(1, dtype=torch.uint8, device=device)
        managed: torch.Tensor = torch.ops.fbgemm.new_managed_tensor(like, [max(size, 1)])
        return managed[:size]


class Reserve:
    """Memory set aside before training starts, so that a checkpoint need not compete for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: dict[tuple[int, bool], list[torch.Tensor]] = defaultdict(list)

    def add(self, size: int, uvm: bool) -> None:
        self._free[size, uvm].append(allocate(size, self._device, uvm))

    def take(self, size: int, uvm: bool, owner: object) -> torch.Tensor:
        """Reserved memory, which comes back when `owner` is dropped, or else new memory."""
        free = self._free.get((size, uvm))
        if not free:
            return allocate(size, self._device, uvm)
        memory = free.pop()
        weakref.finalize(owner, free.append, memory)
        return memory
