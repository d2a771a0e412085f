"""Other folders' suites, with their state on a simulated GPU.

The serving suite needs no line here: its servers run on the `device` fixture too.
"""

import os
import subprocess
import sys

import pytest


@pytest.mark.timeout(1200)
@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="the GPU is a real one")
@pytest.mark.parametrize(
    ("suite", "names"),
    [
        ("tests/train/test_exact.py", "not every_listed"),
        pytest.param("tests/train/test_exact.py", "every_listed", marks=pytest.mark.soak),
        pytest.param("tests/restore", "test", marks=pytest.mark.soak),
        pytest.param("tests/train/test_saving.py", "test", marks=pytest.mark.soak),
        # torch.compile does not trace under the simulation's dispatch mode.
        pytest.param("tests/lookups", "not compiling", marks=pytest.mark.soak),
    ],
)
def test_a_suite_passes_through_the_gpu_engine(suite, names):
    options = "-q", "-p", "tests.gpu.everywhere", "-m", "not soak", "-k", f"not s3 and {names}"
    subprocess.run([sys.executable, "-m", "pytest", *options, suite], check=True)
