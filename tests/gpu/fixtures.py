"""Fixtures that give a test a GPU. A folder's conftest.py imports those that it needs."""

import os

import pytest
import torch

from tests.gpu.simulation import simulate


@pytest.fixture
def gpu():
    """A simulated machine with four GPUs. The test's thread has not chosen one."""
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("the simulation needs TRITON_INTERPRET=1")
    with simulate() as machine:
        yield machine


@pytest.fixture
def device(request):
    """A real GPU where there is one, else a simulated one that is not the current device."""
    if os.environ.get("TRITON_INTERPRET"):
        request.getfixturevalue("gpu")
    return torch.device("cuda", torch.cuda.device_count() - 1)
