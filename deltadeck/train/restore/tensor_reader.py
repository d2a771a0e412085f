"""Fills a rank's tensors: from the node's copies as far as they go, and then from the store."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import torch

from deltadeck.errors import StateError
from deltadeck.fingerprint.tracker import RowFingerprints
from deltadeck.mirror.node.copy import TROUBLE
from deltadeck.mirror.node.reading import CopyReader
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys, layers
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.restore.piece_reader import PieceReader, Read
from deltadeck.train.state.pieces import (
    Piece,
)
from deltadeck.verify.tables import raise_if_any


class Filled(NamedTuple):
    size: int
    cached: int
    """The part of `size` that came from the node's copies."""
    objects: int
    merged_objects: int
    proved: dict[RowFingerprints, int]
    """The trackers that reading has filled in, each with its tensor's address."""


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
        pieces = PieceReader(scanner, advance)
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
    copies: CopyReader, reads: Sequence[Read], pieces: PieceReader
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


def scan_unproved(scanner: DirtyScanner, pieces: list[Piece], filled: Filled | None) -> None:
    """Track these pieces, and scan those that `fill` has not proved in the memory they have now."""
    scanner.track(pieces)
    proved, shards = filled.proved if filled else {}, scanner.shards.values()
    scanner.refresh([s for s in shards if proved.get(s.tracker) != s.piece.tensor.data_ptr()])


def _overlap(pieces: list[Piece]) -> bool:
    """Whether any two of these tensors may share some memory."""
    spans = sorted((piece.tensor.data_ptr(), _extent(piece.tensor)) for piece in pieces)
    return any(start + size > later for (start, size), (later, _) in pairwise(spans))


def _extent(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
