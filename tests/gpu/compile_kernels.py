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

from deltadeck.fingerprint.gpu import kernels as training
from deltadeck.serve.gpu import kernels as serving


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
        "instructions": sorted(
            set(
                re.findall(
                    r"\b(?:ld|st|atom|red)\.global\S*|\b(?:fence|membar)\S*", compiled.asm["ptx"]
                )
            )
        ),
    }


def variants():
    """Each kernel with its pointers' types and its constants. The other arguments are integers."""
    table, threads = {"table": "*i64"}, {"THREADS": training.THREADS}
    yield training.scan, table, threads
    yield training.gather, table, threads
    yield training.compact, table, {"LIST": False}
    yield training.compact, table, {"LIST": True}
    yield training.fill, table, {}
    integers = dict.fromkeys(
        ["call", "ids", "index", "missed_ids", "missed_places", "reports"], "*i64"
    )
    for unit, columns in ("*i64", 64), ("*i8", 16):
        pointers = integers | {"out": unit, "fetched": unit}
        for kernel in serving.probe, serving.fill, serving.read, serving.admit:
            yield kernel, pointers, {"KEYS": 32, "COLUMNS": columns}


if __name__ == "__main__":
    print(
        json.dumps({f"{v[0].__module__}.{v[0].__name__}": compile_kernel(*v) for v in variants()})
    )
