"""Measures what the planner needs: the sizes of a shard's layers, and how much they overlap."""

from bisect import bisect_left
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np

from deltadeck.merge.planner import Layer, Stack
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys, layers
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.store.io import reader

_SAMPLES = 4
"""How many of a shard's ranges have their ids read."""
_SMALL_BYTES = 256 << 10
"""Asking for the ids of a shard this small costs more than rewriting it."""


class Stacks:
    """Measures shards. Those of one table are taken to overlap alike, so ids are read of one."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._shares: dict[tuple[str, int], list[float]] = {}

    def measure(self, shard: Shard) -> Stack:
        deltas = layers.deltas(shard)
        if shard.box.size <= _SMALL_BYTES:
            return _stack(shard, deltas, [1.0] * len(deltas))
        if (kind := (shard.name, len(deltas))) not in self._shares:
            self._shares[kind] = _distinct_shares(self._store, shard.box, deltas)
        return _stack(shard, deltas, self._shares[kind])


def _stack(shard: Shard, deltas: list[list[Chunk]], shares: list[float]) -> Stack:
    box = shard.box
    sizes = [layers.stored_size(box, layer) for layer in deltas]
    totals = list(accumulate(reversed(sizes)))[::-1]
    seqs = [keys.point_of(layer[0].object).seq for layer in deltas]
    dense = (keys.point_of(chunk.object).seq for chunk in shard.chunks if not chunk.sparse)
    based = Counter(seq for seq in dense if seq < seqs[0]).most_common(1)
    starts = [based[0][0] if based else seqs[0] - 1, *seqs[:-1]]

    touched = {block for layer in deltas for chunk in layer for block in layers.blocks(box, chunk)}
    return Stack(
        base=box.size,
        rebase=min(len(touched) * box.block_rows * box.width, box.size),
        layers=tuple(
            Layer(size, max(seq - start, 1), max(round(total * share), size))
            for size, seq, start, total, share in zip(
                sizes, seqs, starts, totals, shares, strict=True
            )
        ),
    )


def _distinct_shares(store: Store, box: Box, deltas: list[list[Chunk]]) -> list[float]:
    """For each layer: of the rows in it and all newer ones, the share that are distinct."""
    rows: Counter[int] = Counter()
    for layer in deltas:
        for chunk in layer:
            rows[chunk.start // box.range_rows] += chunk.count
    # Ranges are drawn at even intervals of their rows, so each draw stands for equally many.
    ranges = sorted(rows)
    ends = list(accumulate(rows[index] for index in ranges))
    draws = Counter(
        ranges[bisect_left(ends, ends[-1] * (draw + 0.5) / _SAMPLES)] for draw in range(_SAMPLES)
    )
    if len(ranges) <= _SAMPLES:
        draws = rows

    distinct, total = np.zeros(len(deltas)), np.zeros(len(deltas))
    with ThreadPoolExecutor(store.readers) as pool:
        for index, count in draws.items():
            seen, weight = np.zeros(box.range(index).rows, np.bool_), count / rows[index]
            for depth in reversed(range(len(deltas))):
                chunks = [c for c in deltas[depth] if c.start // box.range_rows == index]
                for ids in pool.map(lambda chunk: reader.read_ids(store, box, chunk), chunks):
                    ids = ids[ids < box.rows] - index * box.range_rows  # It may have shrunk.
                    distinct[: depth + 1] += weight * np.count_nonzero(~seen[ids])
                    total[: depth + 1] += weight * len(ids)
                    seen[ids] = True
    shares: list[float] = np.divide(distinct, total, np.ones_like(total), where=total > 0).tolist()
    return shares
