"""Which rank writes a shard that several ranks hold alike.

Each rank reports two words for each of its shards, and rank 0 answers each about its own shards
only. So the traffic is linear in ranks.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from deltadeck.staging import protocol
from deltadeck.store.format.geometry import Box
from deltadeck.train.capture.scanner import ShardState
from deltadeck.train.distributed.ranks import OutOfStep


class Holdings(NamedTuple):
    """What one rank holds at one step."""

    step: int
    places: NDArray[np.uint64]
    """For each shard, a hash of its table's name, dtype and shape, and of its box."""
    digests: NDArray[np.uint64]
    comparable: NDArray[np.bool_]
    """False where the scan left rows unread, so that the digest says nothing yet."""


class Assignment(NamedTuple):
    """For each of one rank's shards: who writes it, and whether no other rank has its place."""

    owners: NDArray[np.int32]
    exclusive: NDArray[np.bool_]
    provisional: bool
    """True on every rank if some shard that had been exclusive no longer is, and needs a digest."""


def holdings(step: int, shards: Iterable[ShardState]) -> Holdings:
    places, digests, comparable = [], [], []
    for shard in shards:
        piece = shard.piece
        places.append(_place(piece.name, piece.dtype, piece.shape, piece.box))
        digests.append(shard.tracker.digest)
        comparable.append(not shard.exclusive)
    words = np.array([places, digests], np.uint64)
    return Holdings(step, words[0], words[1], np.array(comparable, np.bool_))


def assign(ranks: Sequence[Holdings]) -> list[Assignment]:
    """Give each shard to the first rank that has the same content in the same place."""
    if len(steps := {rank.step for rank in ranks}) > 1:
        raise OutOfStep(
            f"the ranks are at steps {min(steps)} to {max(steps)}; all must call step() alike"
        )
    sizes = [len(rank.places) for rank in ranks]
    places = np.concatenate([rank.places for rank in ranks])
    digests = np.concatenate([rank.digests for rank in ranks])
    owners = np.arange(len(ranks), dtype=np.int32).repeat(sizes)
    _, inverse, holders = np.unique(places, return_inverse=True, return_counts=True)
    exclusive = holders[inverse] == 1

    shared = np.flatnonzero(~exclusive)
    provisional = not np.concatenate([rank.comparable for rank in ranks])[shared].all()
    # The sort is stable, so each run of equal shards starts with that of the lowest rank.
    shared = shared[np.lexsort((digests[shared], places[shared]))]
    starts = np.ones(len(shared), np.bool_)
    starts[1:] = (np.diff(places[shared]) | np.diff(digests[shared])) != 0
    owners[shared] = owners[shared[starts]][starts.cumsum() - 1]

    ends = np.cumsum(sizes)[:-1]
    answers = zip(np.split(owners, ends), np.split(exclusive, ends), strict=True)
    return [Assignment(*answer, provisional) for answer in answers]


@lru_cache(maxsize=1 << 16)
def _place(name: str, dtype: str, shape: tuple[int, ...], box: Box) -> int:
    return xxhash.xxh3_64_intdigest(protocol.encode((name, dtype, shape, box)))
