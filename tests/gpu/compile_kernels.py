"""Compiles every Triton kernel for sm_90, which needs no GPU, and prints what each became.

A program of its own, since a process that interprets kernels cannot compile them.
"""

import json
import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from deltadeck.fingerprint.gpu import kernels as gpu_kernel


def compile_kernel(kernel, pointers, constants):
    signature = {
        name: "constexpr" if name in constants else pointers.get(name, "i32")
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32))
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "instructions": sorted(
            set(
                re.findall(
                    r"\b(?:ld|st|atom|red)\.global\S*|\b(?:fence|membar)\S*", compiled.asm["ptx"]
                )
            )
        ),
    }


def training_kernels():
    tile = {"THREADS": gpu_kernel.THREADS}
    for name, constants in [
        ("scan", tile),
        ("gather", tile),
        ("compact", {"LIST": False}),
        ("compact", {"LIST": True}),
        ("fill", {}),
    ]:
        kernel = getattr(gpu_kernel, name)
        yield name, compile_kernel(kernel, {"table": "*i64"}, constants)


if __name__ == "__main__":
    print(json.dumps([*training_kernels()]))
