"""Reads stored tables into tensors, straight into their memory wherever it holds plain rows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import psutil
import torch

from deltadeck.errors import StateError
from deltadeck.fingerprint.cpu import Span
from deltadeck.fingerprint.hash import MASK
from deltadeck.fingerprint.tracker import RowFingerprints
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys, layers
from deltadeck.store.format.records import Shard
from deltadeck.store.io import pages, reader
from deltadeck.store.io.sinks import ArraySink, Sink
from deltadeck.train.capture.scanner import DirtyScanner, ShardState
from deltadeck.train.restore.advice import Form
from deltadeck.train.restore.device_sink import DeviceSink
from deltadeck.train.state.pieces import TORCH_DTYPES, Piece, as_array, bytes_of, row_stride
from deltadeck.units import format_size
from deltadeck.verify.shards import Target
from deltadeck.verify.tables import read_shards


class Read(NamedTuple):
    """A live piece, and the stored shards that meet it."""

    piece: Piece
    shards: list[Shard]


class Filled(NamedTuple):
    size: int
    objects: int
    merged_objects: int
    proved: dict[RowFingerprints, int]
    """The trackers that reading has filled in and proved, each with its tensor's address."""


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
            return new_memory(torch.empty(stored.shape, dtype=dtype, device=device or "cpu"))
        except RuntimeError as error:
            raise StateError(f"cannot allocate {name}: {error}") from error


def fill(store: Store, reads: Sequence[Read], scanner: DirtyScanner, show: bool) -> Filled:
    """Read the pieces. `scanner` then tracks them, but has seen only those that are `proved`."""
    scanner.track([read.piece for read in reads])
    targets: list[Target] = []
    proved, rest = {}, []
    for read in reads:
        piece, shards = read
        same = len(shards) == 1 and shards[0].box == piece.box
        if not same and sum(s.box.overlap(piece.box).size for s in shards) != piece.box.size:
            raise StateError(f"the checkpoint lacks some rows of {piece.name} that this rank holds")
        if piece.box.size:
            state = scanner.shards[piece.name, piece.box]
            if own := _targets(read, state):
                targets += own
                proved[state.tracker] = piece.tensor.data_ptr()
                state.tracker.digest = sum(shard.digest for shard in shards) & MASK
            else:
                rest.append(read)
    with sinks_of([read.piece for read in rest]) as sinks:
        requests = [
            request
            for read, sink in zip(rest, sinks, strict=True)
            for request in reader.requests_for(read.shards, sink)
        ]
        size = sum(layers.stored_size(request.box, request.chunks) for request in requests)

        def total() -> int:
            return size + sum(layers.stored_size(t.shard.box, t.shard.chunks) for t in targets)

        with byte_progress("restoring", total, show) as advance:
            reader.read(store, requests, advance)
            loaded = read_shards(store, targets, advance, torch.get_num_threads())
    objects = {chunk.object for request in requests for chunk in request.chunks}
    objects.update(loaded.objects)
    if _overlap([read.piece for read in reads if read.piece.box.size]):
        proved.clear()  # What was hashed for one tensor may have been overwritten for another.
    return Filled(size + loaded.size, len(objects), sum(map(keys.is_merged, objects)), proved)


def scan_unproved(scanner: DirtyScanner, pieces: list[Piece], filled: Filled | None) -> None:
    """Track these pieces, and scan those that `fill` has not proved in the memory they have now."""
    scanner.track(pieces)
    proved, shards = filled.proved if filled else {}, scanner.shards.values()
    scanner.refresh([s for s in shards if proved.get(s.tracker) != s.piece.tensor.data_ptr()])


def _targets(read: Read, state: ShardState) -> list[Target]:
    """Where each shard goes, if the piece is in host memory and consists of whole shards."""
    (piece, shards), span, tracker = read, state.rows.matrix, state.tracker
    if not piece.tensor.is_cpu or span.owner is not piece.tensor or tracker.group != 1:
        return []
    box, slots, targets = piece.box, tracker.fingerprints.ctypes.data, []
    for shard in shards:
        row = shard.box.row - box.row
        if shard.box.width != box.width or shard.box.column != box.column:
            return []
        if not 0 <= row <= box.rows - shard.box.rows:
            return []
        targets.append(
            Target(shard, span.address + row * span.stride, span.stride, slots + 8 * row)
        )
    return targets


def _overlap(pieces: list[Piece]) -> bool:
    """Whether any two of these tensors may share some memory."""
    spans = sorted((piece.tensor.data_ptr(), _extent(piece.tensor)) for piece in pieces)
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def new_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Prepare a tensor that was just made for being filled."""
    if type(tensor) is torch.Tensor and tensor.is_cpu:
        pages.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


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
