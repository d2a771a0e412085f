"""The tests that use a real GPU where there is one."""

import subprocess
import sys

FILES = (
    "tests/fingerprint/test_gpu.py",
    "tests/gpu/test_real_device.py",
    "tests/train/test_exact.py::test_gpu_state_is_captured_before_the_next_write",
    "tests/gpu/test_main_job.py",
    "tests/serve/test_direct.py",
    "tests/serve/test_lookups.py",
    "tests/serve/test_modules.py",
)


def run(device, folder):
    options = "-v", "-m", "not soak", "-k", "not s3", "--basetemp", folder / "tests"
    subprocess.run([sys.executable, "-m", "pytest", *options, *FILES], check=True)
