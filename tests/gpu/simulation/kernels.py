"""Triton's interpreter, with a GPU's rules for where a kernel runs and when it is compiled."""

import inspect
import threading
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from triton.runtime import interpreter

from tests.gpu.simulation.tensors import gpu_of

_one_at_a_time = threading.RLock()
"""The interpreter keeps the running program's number in a global."""


def install(machine, patch):
    run, patch_language = interpreter.InterpretedFunction.run, interpreter._patch_lang
    patched, look_up = {}, cache(interpreter._get_np_dtype)

    def numpy_dtype(kind):
        return np.dtype(np.uint64) if kind.scalar.is_ptr() else look_up(kind.scalar)

    def launch(kernel, *args, grid, warmup, **kwargs):
        index = machine.index()  # Triton uses the current device, wherever the arguments are.
        known = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
        arguments = inspect.signature(kernel.fn).bind(*args, **known).arguments
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and value.numel() and gpu_of(value) != index:
                assert machine.is_pinned(value.data_ptr()), f"GPU {index} cannot reach {name}"
        variant = index, kernel.fn, *(_specialized(kernel, *item) for item in arguments.items())
        if variant not in machine.variants:
            if not machine.has_compiler:
                raise RuntimeError("Failed to find C compiler")
            machine.count("compiles")
            machine.on_compile(kernel.fn.__name__)
            machine.variants.add(variant)
        machine.launch(index)
        with _one_at_a_time, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            patched.clear()
            with torch.inference_mode(), np.errstate(over="ignore"):
                run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return Compiled(kernel, arguments)

    class Compiled:
        """One variant of a kernel, which takes any tensor for an address and checks nothing."""

        def __init__(self, kernel, arguments):
            self._kernel = kernel
            self._types = [getattr(value, "dtype", None) for value in arguments.values()]

        def __getitem__(self, grid):
            def call(*args, stream):
                assert len(grid) == 3 and stream == machine.stream(machine.index()).cuda_stream
                cast = (
                    value.view(-1).view(torch.uint8).view(kind) if kind else value
                    for value, kind in zip(args, self._types, strict=True)
                )
                before = machine.counts["compiles"]
                launch(self._kernel, *cast, grid=grid, warmup=False)
                assert machine.counts["compiles"] == before, "these arguments need another variant"

            return call

    def patch_language_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    patch.setattr(interpreter.InterpretedFunction, "run", launch)
    # These only make the interpreter faster.
    patch.setattr(interpreter, "_patch_lang", patch_language_once)
    patch.setattr(interpreter, "np_umulhi_u64", _high_product)
    patch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    builder = interpreter.interpreter_builder  # It drops its overflow checks' results anyway.
    patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


def _specialized(kernel, name, value):
    """What Triton compiles another variant for, if an argument differs in it."""
    if "constexpr" in str(kernel.fn.__annotations__.get(name)):
        return value
    pointer = isinstance(value, torch.Tensor)
    number = value.data_ptr() if pointer else value
    kind = value.dtype if pointer else -(2**31) <= number < 2**31
    if name in (kernel.kwargs.get("do_not_specialize") or ()):
        return kind
    unaligned = name in (kernel.kwargs.get("do_not_specialize_on_alignment") or ())
    return kind, number == 1, unaligned or number % 16 == 0


def _high_product(a, b):
    half, low = np.uint64(32), np.uint64(0xFFFFFFFF)
    a, b = a.astype(np.uint64), b.astype(np.uint64)
    first = (a >> half) * (b & low) + ((a & low) * (b & low) >> half)
    second = (a & low) * (b >> half) + (first & low)
    return (a >> half) * (b >> half) + (first >> half) + (second >> half)
