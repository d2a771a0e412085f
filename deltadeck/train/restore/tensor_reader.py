"""Reads stored tables into tensors, straight into their memory wherever it holds plain rows."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice, pairwise
from typing import NamedTuple

import psutil
import torch
from more_itertools import constrained_batches

from deltadeck.errors import StateError
from deltadeck.fingerprint.cpu import Span
from deltadeck.fingerprint.hash import MASK
from deltadeck.fingerprint.tracker import RowFingerprints
from deltadeck.mirror.node.copy import TROUBLE
from deltadeck.mirror.node.reading import CopyReader
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Readable, Store
from deltadeck.store.format import keys, layers
from deltadeck.store.format.records import Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink, Sink
from deltadeck.train.capture.scanner import DirtyScanner, ShardState
from deltadeck.train.restore.advice import Form
from deltadeck.train.restore.device_sink import DeviceSink
from deltadeck.train.state.pieces import (
    TORCH_DTYPES,
    Piece,
    as_array,
    bytes_of,
    new_memory,
    row_stride,
)
from deltadeck.units import format_size
from deltadeck.verify.shards import Target, load_shards
from deltadeck.verify.tables import Advance, raise_if_any

_GROUP_BYTES = 512 << 20


class Read(NamedTuple):
    """A live piece, and the stored shards that meet it."""

    piece: Piece
    shards: list[Shard]

    @property
    def is_one_shard(self) -> bool:
        return len(self.shards) == 1 and self.shards[0].box == self.piece.box


class Filled(NamedTuple):
    size: int
    cached: int
    """The part of `size` that came from the node's copies."""
    objects: int
    merged_objects: int
    proved: dict[RowFingerprints, int]
    """The trackers that reading has filled in, each with its tensor's address."""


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


def fill(
    store: Store,
    reads: Sequence[Read],
    scanner: DirtyScanner,
    show: bool,
    copies: CopyReader | None = None,
) -> Filled:
    """Read the pieces, from the node's copies where those prove right. `scanner` tracks them."""
    scanner.track([read.piece for read in reads])
    for read in (read for read in reads if not read.is_one_shard):
        piece, shards = read
        if sum(s.box.overlap(piece.box).size for s in shards) != piece.box.size:
            raise StateError(f"the checkpoint lacks some rows of {piece.name} that this rank holds")
    reads = [read for read in reads if read.piece.box.size]

    def total() -> int:
        return sum(layers.stored_size(s.box, s.chunks) for read in reads for s in read.shards)

    with byte_progress("restoring", total, show) as advance:
        pieces = _PieceReader(scanner, advance)
        cached, todo = _read_copies(copies, reads, pieces) if copies else (0, reads)
        own = [read.shards[0] for read in todo if read.is_one_shard]
        overlay = copies and copies.filling(own)
        raise_if_any(store, pieces.read(overlay or store, todo))
        if copies and overlay and todo:
            copies.keep(own, overlay)
    # What was hashed for one tensor may have been overwritten for another.
    scanned = {} if _overlap([read.piece for read in reads]) else pieces.scanned
    objects = pieces.objects
    return Filled(pieces.size, cached, len(objects), sum(map(keys.is_merged, objects)), scanned)


def _read_copies(
    copies: CopyReader, reads: Sequence[Read], pieces: "_PieceReader"
) -> tuple[int, list[Read]]:
    """Returns the bytes that the copies gave, and the reads that are left for the store."""
    whole = [read for read in reads if read.is_one_shard]
    guesses, overlay = copies.guesses([read.shards[0] for read in whole])
    tried, right = [Read(whole[n].piece, [shard]) for n, shard in guesses.items()], []
    with suppress(*TROUBLE):
        pieces.read(overlay, tried, checksums=False)
        right = [shard for piece, (shard,) in tried if pieces.digest(piece) == shard.digest]
    copies.keep(right, overlay)
    done = {(shard.name, shard.box) for shard in right}
    left = [read for read in reads if (read.piece.name, read.piece.box) not in done]
    return sum(map(overlay.local_size, right)), left


class _PieceReader:
    """Reads pieces, and gives their trackers the fingerprints of what was read."""

    def __init__(self, scanner: DirtyScanner, advance: Advance) -> None:
        self._scanner, self._advance = scanner, advance
        self.digest = scanner.digest
        self.scanned: dict[RowFingerprints, int] = {}
        self.size, self.objects = 0, set[str]()

    def read(self, store: Readable, reads: Sequence[Read], checksums: bool = True) -> list[Shard]:
        """Returns the shards that are known by now not to have their digests."""
        targets: list[Target] = []
        direct, rest = [], []
        for read in reads:
            state = self._scanner.shards[read.piece.name, read.piece.box]
            self.scanned[state.tracker] = read.piece.tensor.data_ptr()
            if own := _targets(read, state):
                targets += own
                direct.append((state.tracker, len(own)))
            else:
                rest.append(read)
        self._read_through_sinks(store, rest, checksums)
        loaded = load_shards(store, targets, self._advance, torch.get_num_threads())
        digests = iter(loaded.digests)
        for tracker, count in direct:
            tracker.digest = sum(islice(digests, count)) & MASK
        self.size += loaded.size
        self.objects.update(loaded.objects)
        return loaded.wrong

    def _read_through_sinks(self, store: Readable, reads: list[Read], checksums: bool) -> None:
        """While one group of pieces is read and uploaded, the one before it is hashed."""
        arrived: Sequence[Read] = ()
        groups = constrained_batches(reads, _GROUP_BYTES, None, lambda r: r.piece.box.size, False)
        for group in groups:
            with sinks_of([read.piece for read in group]) as sinks, ThreadPoolExecutor(1) as thread:
                pairs = zip(group, sinks, strict=True)
                requests = [
                    r for read, sink in pairs for r in reader.requests_for(read.shards, sink)
                ]
                reading = thread.submit(
                    reader.read, store, requests, self._advance, None, checksums
                )
                self._scan(arrived)
                reading.result()
            arrived = group
            self.size += sum(layers.stored_size(box, chunks) for box, chunks, _ in requests)
            self.objects.update(chunk.object for request in requests for chunk in request.chunks)
        self._scan(arrived)

    def _scan(self, reads: Sequence[Read]) -> None:
        states = [self._scanner.shards[piece.name, piece.box] for piece, _ in reads]
        for state in states:
            state.rows.matrix = None  # It may be a copy of the tensor as that was before.
        if states:
            self._scanner.refresh(states)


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
