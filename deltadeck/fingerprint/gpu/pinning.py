"""Pins host memory that exists already, so that a GPU can reach it directly."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import torch

from deltadeck.log import log

_PORTABLE, _MAPPED = 1, 2
"""The flags of `cudaHostRegister`: for every GPU of the process, and for kernels to read."""


def pin(address: int, size: int, device: torch.device, what: str) -> int | None:
    """The address at which kernels find this memory. If CUDA refuses, it warns and gives None."""
    mapped = ctypes.c_void_p()

    def register() -> int:
        with torch.cuda.device(device):
            error = int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE | _MAPPED))
            if not error:
                translate = ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2
                if error := translate(ctypes.byref(mapped), ctypes.c_void_p(address), 0):
                    unpin(address, device)
            return error

    # CUDA keeps a failure as its thread's last error, which torch's next launch would raise.
    with ThreadPoolExecutor(1) as thread:
        if error := thread.submit(register).result():
            log.warning("CUDA cannot pin %s (error %d), so copies are slower", what, error)
    return None if error else mapped.value


def unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)
