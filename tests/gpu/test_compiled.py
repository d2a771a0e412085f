import json
import os
import subprocess
import sys


def test_every_kernel_compiles_for_sm_90_with_vector_loads_and_no_fence():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert len(kernels) == 8
    assert (
        max(kernel["spilled"] for kernel in kernels.values()) <= 16
    )  # Triton 3.6 spills a little.
    for name in ("scan", "gather"):
        kernel = kernels[f"deltadeck.fingerprint.gpu.kernels.{name}"]
        assert "ld.global.v2.b64" in kernel["instructions"]
        ordered = ("acq", "rel.", "release", "fence", "membar")
        assert not [i for i in kernel["instructions"] if any(word in i for word in ordered)]
        assert kernel["registers"] <= 128  # With more, under four programs share a multiprocessor.
