"""Reads stored tables into tensors, straight into their memory wherever it holds plain rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from deltadeck.train.restore.advice import Form
from deltadeck.train.restore.device_sink import DeviceSink
from deltadeck.train.state.pieces import TORCH_DTYPES, Piece, as_array, bytes_of, row_stride
from deltadeck.units import format_size


class Read(NamedTuple):
    """A live piece, and the stored shards that meet it."""

    piece: Piece
    shards: list[Shard]


class Filled(NamedTuple):
    size: int
    objects: int
    merged_objects: int


class MemoryBudget:
    """Makes tensors for stored tables, within the free memory: a record may claim any shape."""

    def __init__(self) -> None:
        self._left = psutil.virtual_memory().available + psutil.swap_memory().free

    def empty(self, name: str, stored: Form, device: torch.device | None = None) -> torch.Tensor:
        """An uninitialized tensor, on the CPU unless a device is given."""
        dtype = TORCH_DTYPES[stored.dtype]
        size = math.prod(stored.shape) * dtype.itemsize
        if device is None:
            if size > self._left:
                raise StateError(
                    f"{name} needs {format_size(size)}, and {format_size(self._left)} of"
                    " memory is left; restore in place, or on a larger machine"
                )
            self._left -= size
        try:
            return torch.empty(stored.shape, dtype=dtype, device=device or "cpu")
        except RuntimeError as error:
            raise StateError(f"cannot allocate {name}: {error}") from error


def fill(store: Store, reads: Sequence[Read], show: bool) -> Filled:
    for piece, shards in reads:
        if sum(shard.box.overlap(piece.box).size for shard in shards) != piece.box.size:
            raise StateError(f"the checkpoint lacks some rows of {piece.name} that this rank holds")
    reads = [read for read in reads if read.piece.box.size]
    with sinks_of([read.piece for read in reads]) as sinks:
        requests = [
            request
            for read, sink in zip(reads, sinks, strict=True)
            for request in reader.requests_for(read.shards, sink)
        ]
        size = sum(layers.stored_size(request.box, request.chunks) for request in requests)
        with byte_progress("restoring", size, show) as advance:
            reader.read(store, requests, advance)
    objects = {chunk.object for request in requests for chunk in request.chunks}
    return Filled(size, len(objects), sum(map(keys.is_merged, objects)))


@contextmanager
def sinks_of(pieces: Sequence[Piece]) -> Iterator[list[Sink]]:
    """A sink for each piece. One whose memory does not hold plain rows gets them at the end."""
    sinks: list[Sink] = []
    copies = []
    for piece in pieces:
        if row_stride(piece) is None:
            plain = torch.empty_like(piece.tensor, memory_format=torch.contiguous_format)
            copies.append((piece.tensor, plain.copy_(piece.tensor.detach())))
            piece = piece._replace(tensor=plain)
        matrix = bytes_of(piece)
        if isinstance(matrix, Span):
            sinks.append(ArraySink(as_array(matrix, piece.box), piece.box))
        else:
            sinks.append(DeviceSink(matrix, piece.box))
    yield sinks
    with torch.no_grad():
        for target, plain in copies:
            target.copy_(plain)
