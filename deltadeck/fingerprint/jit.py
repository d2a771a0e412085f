"""How kernels are compiled: once, at import, and cached on disk where that is possible."""

from collections.abc import Callable
from typing import Any

import numba

# Not `register_jitable`, though it compiles faster. It optimizes a function before its constant
# arguments are known, and LLVM 22 then dropped a live branch of the kernel for rows of 4 bytes.
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def kernel(signature: str) -> Callable[[Callable[..., Any]], Any]:
    """For a function that Python calls, without the GIL."""
    return lambda function: _compile(numba.njit, signature, function, nogil=True)


def parallel_kernel(function: Callable[[int], None]) -> Any:
    """For a C function of one address, which `parallel.run` calls on several threads."""
    return _compile(numba.cfunc, "void(int64)", function, error_model="numpy")


def _compile(decorator: Any, signature: str, function: Callable[..., Any], **options: Any) -> Any:
    try:
        return decorator(signature, cache=True, **options)(function)
    except (RuntimeError, OSError):  # No folder for the cache can be written.
        return decorator(signature, **options)(function)
