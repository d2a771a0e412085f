"""Reads stored tables into live tensors of another size, row order or dtype, and proves them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.errors import StateError
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import layers
from deltadeck.store.format.geometry import DTYPES, Box, row_dims, whole_box
from deltadeck.store.format.records import Shard
from deltadeck.store.io.sinks import Matrix, Sink, as_items
from deltadeck.train.capture.engines import wait_for_gpus
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore import proof
from deltadeck.train.restore.piece_reader import Read, sinks_of
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.tensor_reader import fill, scan_unproved
from deltadeck.train.state.pieces import TORCH_DTYPES, Piece
from deltadeck.verify.digests import mismatch
from deltadeck.verify.tables import Region, proved_regions

Numbers = NDArray[np.int64]
RowMap = Callable[[Numbers], Numbers]
"""Gives some of today's rows their old numbers, or -1. Rows count along the first dimension."""

_GATHER_BYTES = 4 << 20


class StoredTensor:
    """One table of a checkpoint. Where ranks saved different ones by this name, `rank`'s."""

    def __init__(self, source: Source, name: str, rank: int | None = None) -> None:
        self._tables, self._rank = source.tables, source.rank if rank is None else rank
        table = self._tables.describe(name, self._rank)
        self.name, self.dtype, self.shape = name, table.dtype, tuple(table.shape)
        self.box = whole_box(self.shape, DTYPES[self.dtype].size)

    def shards(self, within: Sequence[Box] | None = None) -> list[Shard]:
        return self._tables.shards(self.name, self._rank, within)


class Transfer(NamedTuple):
    stored: StoredTensor
    pieces: list[Piece]
    old_rows: RowMap | None = None
    """With none, rows keep their numbers."""
    fresh: float | None = None
    """If given, the rows that have no old one are set to this."""


def run_transfers(
    store: Store, ranks: Ranks, scanner: DirtyScanner, transfers: Sequence[Transfer]
) -> int:
    """Carry these out on every rank. Returns the bytes that this rank has read."""
    reads, mapped = [], []

    def read() -> int:
        for transfer in transfers:
            for piece in (piece for piece in transfer.pieces if piece.box.size):
                if transfer.old_rows is None and piece.dtype == transfer.stored.dtype:
                    reads.extend(_old_part(transfer, piece))
                else:
                    mapped.append(_Mapped(transfer, piece))
        filled = fill(store, reads, scanner, ranks.rank == 0)
        size = filled.size + _stream(store, mapped, ranks.rank == 0)
        wait_for_gpus()
        scan_unproved(scanner, [piece for piece, _ in reads], filled)
        return size

    size = ranks.each(read)
    for name in proof.wrong_tables(store, ranks, reads, scanner):
        raise mismatch(store, name)
    scanner.shards.clear()
    return size


def _old_part(transfer: Transfer, piece: Piece) -> list[Read]:
    """The leading rows of a piece that the checkpoint has, which are read straight into place."""
    box, tensor = piece.box.overlap(transfer.stored.box), piece.tensor.detach()
    if box != piece.box:
        count = box.rows * len(tensor) // piece.box.rows
        if transfer.fresh is not None:
            tensor[count:] = transfer.fresh
        tensor = tensor[:count]
    old = piece._replace(box=box, tensor=tensor, tied_to=None)
    return [Read(old, transfer.stored.shards([box]))] if box.size else []


class _Mapped:
    """A piece whose rows are picked out of stored ranges as they pass, and converted."""

    def __init__(self, transfer: Transfer, piece: Piece) -> None:
        stored, box = transfer.stored, piece.box
        self.piece = piece
        self._dtypes = TORCH_DTYPES[stored.dtype], TORCH_DTYPES[piece.dtype]
        old_size, size = (dtype.itemsize for dtype in self._dtypes)
        dims = row_dims(piece.shape, size)
        if dims != row_dims(stored.shape, old_size):
            raise StateError(f"{piece.name} is too wide to be cast as it is read; cast it later")
        if transfer.fresh is not None:
            piece.tensor.detach().fill_(transfer.fresh)
        old = np.arange(box.row, box.row + box.rows)
        if transfer.old_rows:
            # A very wide tensor is stored with several rows to each index of its first dimension.
            index, within = np.divmod(old, math.prod(piece.shape[1:dims]))
            old = transfer.old_rows(index) * math.prod(piece.shape[1:dims]) + within
        self._rows = np.argsort(old, kind="stable")
        self._old = old[self._rows]
        first, last = self._span(stored.box)
        low, high = (int(self._old[first]), int(self._old[last - 1])) if first < last else (0, -1)
        self._columns = box.column // size * old_size, box.width // size * old_size
        met = stored.shards([Box(low, high + 1 - low, *self._columns)]) if first < last else []
        self.shards = [shard for shard in met if len(set(self._span(shard.box))) > 1]

    def take(self, box: Box, matrix: Matrix, sink: Sink) -> None:
        """Write to the sink what it needs of this stored range."""
        shared = box.overlap(Box(box.row, box.rows, *self._columns))
        old_dtype, dtype = self._dtypes
        start = (shared.column - self._columns[0]) // old_dtype.itemsize * dtype.itemsize
        source = as_items(matrix[:, shared.column - box.column :][:, : shared.width])
        first, last = self._span(box)
        batch = max(_GATHER_BYTES // shared.width, 1)
        for at in range(first, last, batch):
            part = slice(at, min(at + batch, last))
            data = source[self._old[part] - box.row].view(np.uint8).reshape(-1, shared.width)
            if dtype != old_dtype:
                data = torch.from_numpy(data).view(old_dtype).to(dtype).view(torch.uint8).numpy()
            sink.write(self._rows[part], slice(start, start + data.shape[1]), data)

    def _span(self, box: Box) -> tuple[int, int]:
        first, last = self._old.searchsorted((box.row, box.row + box.rows)).tolist()
        return first, last


def _stream(store: Store, mapped: list[_Mapped], show: bool) -> int:
    """A digest is of a whole shard, so each stored shard that holds a wanted row is read whole."""
    work = [(number, shard) for number, own in enumerate(mapped) for shard in own.shards]
    if not work:
        return 0
    size = sum(layers.stored_size(shard.box, shard.chunks) for _, shard in work)
    regions = [Region([shard], shard.box) for _, shard in work]
    with (
        sinks_of([own.piece for own in mapped]) as sinks,
        byte_progress("converting", size, show) as advance,
    ):
        for region, box, matrix in proved_regions(store, regions, advance):
            number = work[region][0]
            mapped[number].take(box, matrix, sinks[number])
    return size
