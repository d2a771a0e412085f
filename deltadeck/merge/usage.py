"""Which objects the listed checkpoints use, kept from merge to merge.

An object is used by a run of neighbouring checkpoints. So the table has a row for each object, with
the first and the last of those, and a merge has to read only the checkpoints that are new.
"""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys, records
from deltadeck.store.format.keys import Point

Words = NDArray[np.uint64]
_SEQ_BITS = 37


class Usage(msgspec.Struct, frozen=True):
    rows: memoryview
    """Three columns of 64-bit words: the hash of an object's name, and two positions."""


def hashes(names: Iterable[str]) -> Words:
    """Two names of one hash only keep an object for longer than it is needed."""
    encoded = (name.encode(errors="replace") for name in names)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64)


def among(known: Words, wanted: Words) -> NDArray[np.bool_]:
    """Which of `wanted` are in `known`, which is sorted."""
    found: NDArray[np.bool_] = known.searchsorted(wanted, "right") > known.searchsorted(wanted)
    return found


def position(point: Point) -> int:
    """A point as one word, in the same order."""
    return ((point.timeline << _SEQ_BITS) + point.seq) % (1 << 64)


def rows_of(uses: Iterable[tuple[Point, set[str]]]) -> Words:
    """The rows for neighbouring checkpoints, oldest first, each with the objects that it uses."""
    since: dict[str, int] = {}
    ended: list[tuple[str, int, int]] = []
    last = 0
    for point, names in uses:
        ended += [(name, since.pop(name), last) for name in since.keys() - names]
        last = position(point)
        since.update(dict.fromkeys(names.difference(since), last))
    ended += [(name, first, last) for name, first in since.items()]
    spans = np.array([row[1:] for row in ended], np.uint64).reshape(-1, 2)
    return np.vstack([hashes(row[0] for row in ended), spans.T])


def before(rows: Words, point: Point) -> Words:
    """What the rows say of the checkpoints before this one."""
    return np.vstack([rows[:2], np.minimum(rows[2], max(position(point), 1) - 1)])


def combine(parts: list[Words], listed: Sequence[Point]) -> Words:
    """One table, sorted by hash, of what the listed checkpoints use. It empties `parts`."""
    positions = np.unique(np.array([position(point) for point in listed], np.uint64))
    # A sixteenth of the hashes at a time, since joining takes several times the rows' memory.
    joined = [
        _join(np.hstack([part[:, part[0] >> 60 == digit] for part in parts]), positions)
        for digit in range(16)
    ]
    parts.clear()
    return np.hstack(joined)


def _join(rows: Words, positions: Words) -> Words:
    """Drop the rows that span no listed position, and join an object's rows where they touch."""
    names, first, last = rows
    low = positions.searchsorted(first).astype(np.int32)
    high = positions.searchsorted(last, "right").astype(np.int32) - 1
    order = np.lexsort((low, names))
    order = order[(low <= high)[order]]
    names, low, high = names[order], low[order], high[order]
    # With each name's numbers lifted above those of the name before, one pass joins them all.
    lift = np.cumsum(np.diff(names, prepend=names[:1]) != 0) * (len(positions) + 1)
    reach = np.maximum.accumulate(lift + high)
    starts = np.flatnonzero(lift + low > np.append(-2, reach[:-1])[: len(low)] + 1)
    ends = np.maximum.reduceat(high, starts)
    return np.vstack([names[starts], positions[low[starts]], positions[ends]])


def load(store: Store, key: str | None) -> Words:
    data = records.fetch(store, key, Usage).rows if key and keys.SUMMARY.fullmatch(key) else b""
    if not data or len(data) % 24:
        raise Damaged(f"{store.uri} has no table of the objects in use")
    return np.frombuffer(data, "<u8").reshape(3, -1)


def save(store: Store, key: str, rows: Words) -> None:
    records.save(store, key, Usage(np.ascontiguousarray(rows, "<u8").data.cast("B")))
