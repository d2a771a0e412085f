"""The parts of a tensor that this rank holds, in the whole table's coordinates, and their bytes."""

import math
from collections.abc import Container, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from deltadeck.errors import StateError
from deltadeck.fingerprint.cpu import Span
from deltadeck.fingerprint.tracker import GROUP_BYTES
from deltadeck.store.format.geometry import DTYPES, Box, shard_box
from deltadeck.store.format.layers import whole_of
from deltadeck.store.io import pages
from deltadeck.store.io.sinks import Matrix

TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class Piece(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    """Of the whole table."""
    box: Box
    tensor: torch.Tensor
    tied_to: str | None = None
    """An earlier table that is the same memory."""


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor) is not torch.Tensor and (
        hasattr(tensor, "local_shards") or hasattr(tensor, "to_local")
    )


def dtype_name(tensor: Any, name: str) -> str:
    # Asked for its dtype, a ShardedTensor is slow and warns that it is deprecated.
    sharded = type(tensor) is not torch.Tensor and hasattr(tensor, "local_shards")
    dtype = tensor.metadata().tensor_properties.dtype if sharded else tensor.dtype
    if dtype not in _NAMES:
        raise StateError(f"{name} is of {dtype}, which cannot be stored")
    return _NAMES[dtype]


def shape_of(tensor: Any) -> tuple[int, ...]:
    """A ShardedTensor takes a hundred times as long to tell its size as its metadata does."""
    sharded = type(tensor) is not torch.Tensor and hasattr(tensor, "local_shards")
    return tuple(tensor.metadata().size if sharded else tensor.size())


def pieces_of(tensor: torch.Tensor, name: str) -> list[Piece]:
    if type(tensor) is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
        raise StateError(f"{name} is not initialized yet; run one batch through its lazy module")
    if not is_sharded(tensor):
        _check_plain(tensor, name)
        dtype, shape = dtype_name(tensor, name), tuple(tensor.shape)
        return [Piece(name, dtype, shape, whole_of(shape, dtype), tensor)]
    pieces, dtype, shape = [], dtype_name(tensor, name), shape_of(tensor)
    for offsets, local in _local_shards(tensor, name):
        _check_plain(local, name)
        box = shard_box(shape, DTYPES[dtype].size, offsets, local.shape)
        if box is None:
            raise StateError(f"{name} of shape {shape} is sharded along an inner dimension")
        if box.size or not math.prod(shape):
            pieces.append(Piece(name, dtype, shape, box, local))
    return pieces


def _check_plain(tensor: torch.Tensor, name: str) -> None:
    dispatch = getattr(type(tensor), "__torch_dispatch__", None)  # An SSD's shard is no tensor.
    if dispatch is not torch.Tensor.__torch_dispatch__ or tensor.is_nested:
        raise StateError(f"{name} is a {type(tensor).__name__}, whose bytes cannot be read")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise StateError(f"{name} is on the {tensor.device.type} device; only cpu and cuda work")


def _local_shards(tensor: Any, name: str) -> list[tuple[Sequence[int], torch.Tensor]]:
    if hasattr(tensor, "local_shards"):
        return [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    if any(type(p).__name__ not in ("Shard", "Replicate") for p in tensor.placements):
        raise StateError(
            f"{name} has placements {tensor.placements}; only Shard and Replicate work"
        )
    if tensor.device_mesh.get_coordinate() is None:
        return []
    with torch.no_grad():
        local = tensor.to_local()
    if hasattr(local, "local_offsets"):  # TorchRec wraps several shards in one DTensor.
        # One that holds no shard still has an offset.
        return list(zip(local.local_offsets(), local.local_shards(), strict=False))
    return [(tensor.__create_chunk_list__()[0].offsets, local)]


def table_heights(pieces: Iterable[Piece]) -> set[int]:
    """The numbers of rows of the pieces that have at least two dimensions."""
    return {piece.box.rows for piece in pieces if len(piece.shape) > 1}


def group_rows(piece: Piece, heights: Container[int]) -> int:
    """How many rows of a piece share a fingerprint, given the state's `table_heights`.

    A fingerprint for each element would outweigh a flat tensor. But one with an element for each
    row of a table, such as rowwise Adagrad's state, changes where that table does: groups would
    multiply what is written of it, and beside the table its fingerprints weigh little.
    """
    if len(piece.shape) != 1 or piece.box.rows in heights:
        return 1
    return GROUP_BYTES // piece.box.width


def row_stride(piece: Piece) -> int | None:
    """The bytes from one row to the next, or None if the rows do not lie in memory as such."""
    tensor = piece.tensor
    if tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.is_contiguous():
        stride = piece.box.width
    elif tensor.dim() == 2 and len(tensor) == piece.box.rows and tensor.stride(1) == 1:
        stride = tensor.stride(0) * tensor.element_size()
    else:
        return None
    maybe_freed = tensor.storage_offset() or not tensor.data_ptr()
    if maybe_freed and not tensor.untyped_storage().nbytes() and piece.box.size:
        raise StateError(f"{piece.name} has had its memory freed")
    return stride if stride >= piece.box.width else None


def span_of(piece: Piece) -> Span:
    """A piece as its engine takes it: its own memory if that holds rows, else a copy."""
    tensor, stride = piece.tensor, row_stride(piece)
    if stride is None:
        tensor, stride = tensor.detach().resolve_conj().resolve_neg().contiguous(), piece.box.width
    return Span(tensor.data_ptr(), stride, tensor)


def bytes_of(piece: Piece) -> Span | torch.Tensor:
    """As `span_of`, but a piece on a GPU comes as a tensor of bytes."""
    span = span_of(piece)
    tensor = cast("torch.Tensor", span.owner)
    return span if tensor.is_cpu else byte_tensor(tensor, piece.box, span.stride)


def new_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Prepare a tensor that was just made for being filled, or written to at random."""
    if type(tensor) is torch.Tensor and tensor.is_cpu:
        pages.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def byte_tensor(tensor: torch.Tensor, box: Box, stride: int) -> torch.Tensor:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), offset, (box.rows, box.width), (stride, 1))


def as_array(span: Span, box: Box) -> Matrix:
    """Not by `Tensor.numpy()`, after which the user's tensor could never be resized."""
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (span.address, False),
        "shape": (box.rows, box.width),
        "strides": (span.stride, 1),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=span.owner))
