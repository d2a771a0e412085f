"""Reads chunks into sinks: in parallel, in bounded memory, every byte checked.

Merges, `verify` and any read of part of a shard come through here. Chunks are fetched in the order
of their objects' names, which is the order in which they lie on each other.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Readable
from deltadeck.store.format import extents
from deltadeck.store.format.geometry import ID_BYTES, Box
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.store.io.sinks import Index, Matrix, Sink

BATCH_BYTES = 16 << 20
"""The most that one request reads, and so the scratch memory of each reading thread."""
GAP_BYTES = 128 << 10
"""Reading this much that is not needed costs less than another request."""


class Request(NamedTuple):
    """Lay `chunks` of a shard with this box into a sink.

    Rows outside the sink are skipped, and so are those past the end of a shard that has shrunk.
    """

    box: Box
    chunks: Sequence[Chunk]
    sink: Sink


def requests_for(shards: Iterable[Shard], sink: Sink) -> list[Request]:
    """What fills a sink from the shards of its table."""
    requests = []
    for shard in shards:
        shared = shard.box.overlap(sink.box)
        if shared.size:
            start = shared.row - shard.box.row
            stop = start + shared.rows
            chunks = [c for c in shard.chunks if c.start < stop and start < c.stop]
            requests.append(Request(shard.box, chunks, sink))
    return requests


@dataclass
class _Piece:
    request: Request
    chunk: Chunk
    size: int
    place: memoryview | None = None


@dataclass
class _Batch:
    """Neighbouring chunks of one object, and the batches whose rows they overwrite."""

    key: str
    start: int
    stop: int
    pieces: list[_Piece] = field(default_factory=list)
    after: set[int] = field(default_factory=set)


def read(
    store: Readable,
    requests: Sequence[Request],
    advance: Callable[[int], object] | None = None,
    threads: int | None = None,
    checksums: bool = True,
) -> None:
    """Carry out the requests. `advance` is told of the bytes as they are read.

    Without `checksums` the rows are not checked, and the caller must prove them by their digests.
    """
    scratch = threading.local()
    futures: list[Future[None]] = []

    def run(batch: _Batch) -> None:
        size = batch.stop - batch.start
        if len(getattr(scratch, "memory", b"")) < size:
            scratch.memory = np.empty(max(size, BATCH_BYTES), np.uint8).data
        fetched = _fetch(store, batch, scratch.memory, checksums)
        for earlier in batch.after:
            futures[earlier].result()  # Submitted before this one, so it is running or done.
        for piece, rows, ids in fetched:
            _deliver(piece, rows, ids)
        if advance:
            advance(sum(piece.size for piece in batch.pieces))

    pool = ThreadPoolExecutor(threads or store.readers, "deltadeck-read")
    try:
        for batch in _batches(requests):
            futures.append(pool.submit(run, batch))
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ids(store: Readable, box: Box, chunk: Chunk) -> NDArray[np.int64]:
    """Which of the shard's rows a sparse chunk holds. The rows themselves are not read."""
    offset = chunk.offset + extents.extent_size(chunk.count * box.width)
    extent = memoryview(bytearray(extents.extent_size(chunk.count * ID_BYTES)))
    store.read(chunk.object, offset, [extent])
    ids = _ids(store, chunk, offset, extent)
    return ids[: ids.searchsorted(box.rows)]


def _batches(requests: Sequence[Request]) -> list[_Batch]:
    pieces = [
        (chunk.object, chunk.offset, number, _Piece(request, chunk, chunk.size(request.box.width)))
        for number, request in enumerate(requests)
        for chunk in request.chunks
    ]
    batches: list[_Batch] = []
    writers: dict[tuple[int, int], set[int]] = defaultdict(set)
    has_delta: set[tuple[int, int]] = set()
    for key, offset, number, piece in sorted(pieces, key=lambda item: item[:3]):
        last, stop = batches[-1] if batches else None, offset + piece.size
        if not (
            last
            and last.key == key
            and 0 <= offset - last.stop <= GAP_BYTES
            and stop - last.start <= BATCH_BYTES
        ):
            batches.append(last := _Batch(key, offset, stop))
        last.stop = stop
        last.pieces.append(piece)
        here, span = len(batches) - 1, (number, piece.chunk.start // piece.request.box.range_rows)
        if piece.chunk.sparse or span in has_delta:
            last.after |= writers.pop(span, set()) - {here}
            has_delta.add(span)
        else:
            piece.place = _place(piece)
        writers[span].add(here)
    return batches


def _place(piece: _Piece) -> memoryview | None:
    box, target = piece.request.box, piece.request.sink.box
    start = box.row + piece.chunk.start - target.row
    stop = start + piece.chunk.count
    same_columns = (box.column, box.width) == (target.column, target.width)
    if same_columns and piece.chunk.stop <= box.rows and 0 <= start < stop <= target.rows:
        return piece.request.sink.place(slice(start, stop))
    return None


def _fetch(
    store: Readable, batch: _Batch, scratch: memoryview, checksums: bool
) -> list[tuple[_Piece, Matrix, NDArray[np.int64] | None]]:
    """Read and check a batch. Returns the pieces that did not land in their sinks."""
    buffers, filled = [], 0
    for piece in batch.pieces:
        if piece.place is not None:
            start = piece.chunk.offset - batch.start
            buffers += [scratch[filled:start], piece.place]
            filled = start + len(piece.place)
    store.read(batch.key, batch.start, [*buffers, scratch[filled : batch.stop - batch.start]])

    fetched = []
    for piece in batch.pieces:
        chunk, width = piece.chunk, piece.request.box.width
        stored = scratch[chunk.offset - batch.start :][: piece.size]
        size = chunk.count * width
        end = extents.extent_size(size)
        rows = stored[:size] if piece.place is None else piece.place
        if checksums:
            _verify(store, chunk.object, chunk.offset, rows, stored[size:end])
        if piece.place is None:
            ids = _ids(store, chunk, chunk.offset + end, stored[end:]) if chunk.sparse else None
            fetched.append((piece, np.frombuffer(rows, np.uint8).reshape(-1, width), ids))
    return fetched


def _ids(store: Readable, chunk: Chunk, offset: int, extent: memoryview) -> NDArray[np.int64]:
    size = chunk.count * ID_BYTES
    _verify(store, chunk.object, offset, extent[:size], extent[size:])
    ids = np.frombuffer(extent[:size], "<u4").astype(np.int64) + chunk.start
    if ids[-1] >= chunk.stop or (ids[1:] <= ids[:-1]).any():
        raise Damaged(f"{store.uri}/{chunk.object} holds impossible row ids")
    return ids


def _verify(
    store: Readable, key: str, offset: int, payload: memoryview, trailer: memoryview
) -> None:
    if extents.trailer(key, offset, payload) != trailer:
        raise Damaged(f"{store.uri}/{key} fails its checksum at byte {offset:,}")


def _deliver(piece: _Piece, rows: Matrix, ids: NDArray[np.int64] | None) -> None:
    box, sink = piece.request.box, piece.request.sink
    shift = box.row - sink.box.row
    end = min(sink.box.rows, shift + box.rows)
    index: Index
    if ids is None:
        start = piece.chunk.start + shift
        low, high = max(-start, 0), min(end - start, len(rows))
        index = slice(start + low, start + high)
    else:
        ids += shift
        low, high = ids.searchsorted((0, end))
        index = ids[low:high]
    shared = box.overlap(sink.box)
    if low < high and shared.width:
        source, target = shared.column - box.column, shared.column - sink.box.column
        data = rows[low:high, source : source + shared.width]
        sink.write(index, slice(target, target + shared.width), data)
