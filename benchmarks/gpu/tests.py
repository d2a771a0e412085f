"""The tests that take the `device` fixture, which is now the real GPU."""

import subprocess
import sys

FILES = "tests/fingerprint/test_gpu.py", "tests/gpu", "tests/serve/test_caches.py"


def run(device, folder):
    options = "-q", "-m", "not soak", "--basetemp", folder / "tests"
    subprocess.run([sys.executable, "-m", "pytest", *options, *FILES], check=True)
