"""Simulated GPUs, on which the product's CUDA code runs unchanged.

Tensors stay in host memory but report a CUDA device, `torch.cuda` has streams and events, and
Triton's interpreter runs the kernels. `docs/gpu.md` says what that can and cannot show.
"""

import threading
from contextlib import contextmanager

import pytest

from tests.gpu.simulation import cuda_api, kernels, tensors
from tests.gpu.simulation.machine import Machine


@contextmanager
def simulate(threads=None, **options):
    """Give this thread, and those that start meanwhile, the GPUs of a new `Machine`.

    With more `threads` for each program, the interpreter gets through large tensors sooner.
    """
    machine, run_thread = Machine(**options), threading.Thread._bootstrap_inner

    def run_on_machine(thread):
        with tensors.modes(machine):
            run_thread(thread)

    with pytest.MonkeyPatch.context() as patch:
        for part in (cuda_api, kernels, tensors):
            part.install(machine, patch)
        if threads:
            patch.setattr("deltadeck.fingerprint.gpu.kernels.THREADS", threads)
        patch.setattr(threading.Thread, "_bootstrap_inner", run_on_machine)
        with tensors.modes(machine):
            yield machine
