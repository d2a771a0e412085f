"""Proves that restored tensors equal the saved ones, by their digests."""

from collections import defaultdict
from collections.abc import Sequence

from deltadeck.fingerprint.hash import MASK, PAIR_BYTES
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.geometry import Box
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore.source import Source
from deltadeck.train.state.pieces import Piece
from deltadeck.verify import tables

Share = tuple[str, Box, int]


def _check_own(
    store: Store, source: Source, pieces: Sequence[Piece], scanner: DirtyScanner
) -> tuple[list[str], list[Share]]:
    """The tables that this rank finds wrong, and its share of those that need every rank."""
    wrong, shares, uneven = [], [], []
    for piece in pieces:
        shards, digest = source.shards(piece.name), scanner.digest(piece)
        same = [shard for shard in shards if shard.box == piece.box]
        if (shards[0].dtype, shards[0].shape) != (piece.dtype, piece.shape):
            wrong.append(piece.name)
        elif same:
            wrong += [piece.name] * (same[0].digest != digest)
        else:
            shares.append((piece.name, piece.box, digest))
            if any(box.column % PAIR_BYTES for box in (piece.box, *(s.box for s in shards))):
                uneven.append(piece)
    return wrong + _reread(store, source, uneven, scanner), shares


def check(
    store: Store, source: Source, ranks: Ranks, pieces: Sequence[Piece], scanner: DirtyScanner
) -> list[str]:
    """The tables that any rank finds wrong. Digests add up, so the sharding may have changed."""
    views = ranks.gather(lambda: _check_own(store, source, pieces, scanner))
    wrong = [name for names, _ in views for name in names]
    found: dict[str, set[tuple[Box, int]]] = defaultdict(set)
    for _, shares in views:
        for name, box, digest in shares:
            found[name].add((box, digest))
    for name, shares_found in found.items():
        boxes = [box for box, _ in shares_found]
        # Shards that came back in one piece have been checked, and are on neither side of the sum.
        stored = [s for s in source.shards(name) if any(s.box.overlap(b).size for b in boxes)]
        if any(box.column % PAIR_BYTES for box in (*boxes, *(s.box for s in stored))):
            continue
        if (sum(d for _, d in shares_found) - sum(s.digest for s in stored)) & MASK:
            wrong.append(name)
    return wrong


def _reread(store: Store, source: Source, pieces: list[Piece], scanner: DirtyScanner) -> list[str]:
    """Digests do not add up across a cut inside a pair of words, so read those tables again.

    Each piece is compared with what the store holds there, and each stored shard with its digest
    by the piece that holds its first byte.
    """
    if not pieces:
        return []
    regions = [tables.Region(source.shards(piece.name), piece.box) for piece in pieces]
    tables.verify_shards(
        store,
        [
            shard
            for shards, box in regions
            for shard in shards
            if box.overlap(shard.box._replace(rows=1, width=1)).size
        ],
    )
    digests = zip(pieces, tables.stored_digests(store, regions), strict=True)
    return [piece.name for piece, digest in digests if digest != scanner.digest(piece)]
