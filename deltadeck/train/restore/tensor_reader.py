"""Reads stored tables into tensors, straight into their memory wherever it holds plain rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch

from deltadeck.errors import StateError
from deltadeck.fingerprint.cpu import Span
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys, layers
from deltadeck.store.format.records import Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink, Sink
from deltadeck.train.restore.device_sink import DeviceSink
from deltadeck.train.state.pieces import TORCH_DTYPES, Piece, as_array, bytes_of, row_stride
from deltadeck.units import format_size


class Filled(NamedTuple):
    size: int
    objects: int
    merged_objects: int


class MemoryBudget:
    """Makes tensors for stored tables, within the free memory: a record may claim any shape."""

    def __init__(self) -> None:
        self._left = psutil.virtual_memory().available + psutil.swap_memory().free

    def empty(self, stored: Shard, device: str = "cpu") -> torch.Tensor:
        dtype = TORCH_DTYPES[stored.dtype]
        size = math.prod(stored.shape) * dtype.itemsize
        if device == "cpu":
            if size > self._left:
                raise StateError(
                    f"{stored.name} needs {format_size(size)}, and {format_size(self._left)} of"
                    " memory is left; restore in place, or on a larger machine"
                )
            self._left -= size
        try:
            return torch.empty(stored.shape, dtype=dtype, device=device)
        except RuntimeError as error:
            raise StateError(f"cannot allocate {stored.name}: {error}") from error


def fill(store: Store, work: Sequence[tuple[Piece, list[Shard]]], show: bool) -> Filled:
    requests, copies = [], []
    for piece, shards in work:
        if sum(shard.box.overlap(piece.box).size for shard in shards) != piece.box.size:
            raise StateError(f"the checkpoint lacks some rows of {piece.name} that this rank holds")
        if not piece.box.size:
            continue
        if row_stride(piece) is None:
            plain = torch.empty_like(piece.tensor, memory_format=torch.contiguous_format)
            copies.append((piece.tensor, plain))
            piece = piece._replace(tensor=plain)
        requests += reader.requests_for(shards, _sink(piece))
    size = sum(layers.stored_size(request.box, request.chunks) for request in requests)
    with byte_progress("restoring", size, show) as advance:
        reader.read(store, requests, advance)
    with torch.no_grad():
        for target, plain in copies:
            target.copy_(plain)
    objects = {chunk.object for request in requests for chunk in request.chunks}
    return Filled(size, len(objects), sum(map(keys.is_merged, objects)))


def _sink(piece: Piece) -> Sink:
    matrix = bytes_of(piece)
    if isinstance(matrix, Span):
        return ArraySink(as_array(matrix, piece.box), piece.box)
    return DeviceSink(matrix, piece.box)
