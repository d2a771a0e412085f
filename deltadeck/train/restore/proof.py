"""Proves that restored tensors equal the saved ones, by their digests.

A rank settles what it can alone. For a shard that is now cut over several ranks, rank 0 adds up
their digests.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from more_itertools import flatten

from deltadeck.fingerprint.hash import MASK, PAIR_BYTES
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.geometry import Box
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore.piece_reader import Read
from deltadeck.verify import tables


class _Share(NamedTuple):
    """A live piece's digest, with those of the stored shards that it meets."""

    name: str
    box: Box
    digest: int
    stored: list[tuple[Box, int]]


def wrong_tables(
    store: Store, ranks: Ranks, reads: Sequence[Read], scanner: DirtyScanner
) -> list[str]:
    """The tables that any rank finds wrong. `scanner` has just scanned the pieces."""
    wrong, uneven = ranks.decide(lambda: _check_own(reads, scanner), _add_up)
    if uneven:
        own = [read for read in reads if read.piece.name in uneven]
        wrong += ranks.decide(lambda: _reread(store, own, scanner), lambda own: [*flatten(own)])
    return wrong


def _check_own(reads: Sequence[Read], scanner: DirtyScanner) -> tuple[list[str], list[_Share]]:
    """The tables that this rank finds wrong, and its shares of those that need other ranks."""
    wrong, shares = [], []
    for piece, shards in reads:
        digest = scanner.digest(piece)
        if same := [shard for shard in shards if shard.box == piece.box]:
            wrong += [piece.name] * (same[0].digest != digest)
        elif piece.box.size:
            stored = [(shard.box, shard.digest) for shard in shards]
            shares.append(_Share(piece.name, piece.box, digest, stored))
    return wrong, shares


def _add_up(views: list[tuple[list[str], list[_Share]]]) -> tuple[list[str], set[str]]:
    """The tables that are wrong, and those that are cut where digests do not add up."""
    wrong, uneven = [name for names, _ in views for name in names], set()
    found: dict[str, set[tuple[Box, int]]] = defaultdict(set)
    stored: dict[str, set[tuple[Box, int]]] = defaultdict(set)
    for share in (share for _, shares in views for share in shares):
        found[share.name].add((share.box, share.digest))
        stored[share.name].update(share.stored)
    for name, own in found.items():
        if any(box.column % PAIR_BYTES for box, _ in own | stored[name]):
            uneven.add(name)
        elif (sum(d for _, d in own) - sum(d for _, d in stored[name])) & MASK:
            wrong.append(name)
    return list(dict.fromkeys(wrong)), uneven


def _reread(store: Store, reads: list[Read], scanner: DirtyScanner) -> list[str]:
    """Digests do not add up across a cut inside a pair of words, so read those tables again.

    Each piece is compared with what the store holds there, and each stored shard with its digest
    by the piece that holds its first byte.
    """
    owned = [
        shard
        for piece, shards in reads
        for shard in shards
        if piece.box.overlap(shard.box._replace(rows=1, width=1)).size
    ]
    tables.verify_shards(store, owned)
    digests = tables.stored_digests(store, [tables.Region(s, piece.box) for piece, s in reads])
    pairs = zip(reads, digests, strict=True)
    return [piece.name for (piece, _), digest in pairs if digest != scanner.digest(piece)]
