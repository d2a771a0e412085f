"""Other folders' suites, with their state on a simulated GPU.

The serving suite needs no line here: its servers run on the `device` fixture too.
"""

import os
import subprocess
import sys

import pytest

SLOW = pytest.mark.soak
CANNOT_RUN = "compiling"
"""`torch.compile` refuses to trace under the simulation's dispatch mode."""


@pytest.mark.timeout(1200)
@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="the GPU is a real one")
@pytest.mark.parametrize(
    "suite",
    [
        "tests/train/test_exact.py",
        pytest.param("tests/restore", marks=SLOW),
        pytest.param("tests/lookups", marks=SLOW),
    ],
)
def test_a_suite_passes_through_the_gpu_engine(suite):
    options = (
        "-q",
        "-p",
        "tests.gpu.everywhere",
        "-m",
        "not soak",
        "-k",
        f"not s3 and not {CANNOT_RUN}",
    )
    subprocess.run([sys.executable, "-m", "pytest", *options, suite], check=True)
