"""Runs a kernel on several threads at once: the trainer's own OpenMP threads, if it has any.

Those spin for some milliseconds after each torch operation, so threads of ours would have to share
their cores with them for just that long.
"""

import ctypes
import os
import threading
from typing import Any

_forked = False


def run(kernel: Any, argument: int, threads: int) -> None:
    """Return when all threads have: they hold bare addresses, so nothing may cut this short."""
    parallel = None if _forked or threads == 1 else getattr(_process, "GOMP_parallel", None)
    if parallel:
        parallel(ctypes.c_void_p(kernel.address), ctypes.c_void_p(argument), threads, 0)
        return
    helpers = [threading.Thread(target=kernel.ctypes, args=[argument]) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    try:
        kernel.ctypes(argument)
    finally:
        for helper in helpers:
            helper.join()


def _note_fork() -> None:
    """OpenMP would wait for ever on the threads that the parent had."""
    global _forked
    _forked = True


_process = ctypes.CDLL(None)
os.register_at_fork(after_in_child=_note_fork)
