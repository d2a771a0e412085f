"""Triton compiles a kernel at its first launch, which fails on a machine that lacks its tools."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from deltadeck.errors import ConfigError, DeltaDeckError


@contextmanager
def first_launch(device: torch.device) -> Iterator[None]:
    """A block on `device` that launches kernels for the first time, and says what they lack."""
    try:
        with torch.cuda.device(device):
            yield
    except (DeltaDeckError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ConfigError(
            f"Triton cannot run a kernel on {device}: {error}. It needs a C compiler (gcc, or set"
            " CC), Python's headers (Python.h) and a folder that it can write to (~/.triton, or"
            " set TRITON_CACHE_DIR)"
        ) from error
