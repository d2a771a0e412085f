"""A checkpoint of another format, opened but not yet read."""

import mmap
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)


class Slice(NamedTuple):
    """A part of a tensor. Its pages leave memory when it is dropped, or at the next `open`."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    open: Callable[[], torch.Tensor]


@dataclass
class Foreign:
    value: Any = None
    named: bool = False
    """Whether the keys of `value` are known to be the names of a `state`."""
    step: int = 0
    sharded: set[int] = field(default_factory=set)
    """The ids of tensors that some ranks may not list when they restore."""
    parameters: dict[str, list[str]] | None = None
    """Only from DCP: the names that each optimizer's parameters had, by its key in `value`."""
    release: Callable[[], None] = lambda: None
    """Drops the pages that were read through the real tensors in `value`."""
    _slices: dict[int, tuple[torch.Tensor, list[Slice]]] = field(default_factory=dict)

    def stand_in(
        self, dtype: torch.dtype, shape: tuple[int, ...], slices: list[Slice]
    ) -> torch.Tensor:
        """Return a tensor without data, to put into `value` in place of these slices."""
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._slices[id(tensor)] = tensor, slices
        return tensor

    def slices(self, tensor: torch.Tensor) -> list[Slice]:
        def whole() -> torch.Tensor:
            self.release()
            return tensor.detach()

        if tensor.is_meta:
            return self._slices.get(id(tensor), (tensor, []))[1]
        return [Slice((0,) * tensor.dim(), tuple(tensor.shape), whole)]


def map_file(path: Path) -> mmap.mmap:
    """Map a file read-only. Linux refuses torch's writable map of one larger than memory."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def tensor_on(mapping: mmap.mmap, start: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a flat tensor on some bytes of a read-only map. Nothing may write to it."""
    return torch.frombuffer(mapping, dtype=dtype, count=size // dtype.itemsize, offset=start)
