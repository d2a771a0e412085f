"""Reads stored shards into live pieces, straight into their memory wherever it holds plain rows."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import torch
from more_itertools import constrained_batches

from deltadeck.fingerprint.cpu import Span
from deltadeck.fingerprint.hash import MASK
from deltadeck.fingerprint.tracker import RowFingerprints
from deltadeck.store.backends.interface import Readable
from deltadeck.store.format import layers
from deltadeck.store.format.records import Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink, Sink
from deltadeck.train.capture.scanner import DirtyScanner, ShardState
from deltadeck.train.restore.device_sink import DeviceSink
from deltadeck.train.state.pieces import (
    Piece,
    as_array,
    bytes_of,
    row_stride,
)
from deltadeck.verify.shards import Target, load_shards
from deltadeck.verify.tables import Advance

_GROUP_BYTES = 512 << 20


class Read(NamedTuple):
    """A live piece, and the stored shards that meet it."""

    piece: Piece
    shards: list[Shard]

    @property
    def is_one_shard(self) -> bool:
        return len(self.shards) == 1 and self.shards[0].box == self.piece.box


class PieceReader:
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
