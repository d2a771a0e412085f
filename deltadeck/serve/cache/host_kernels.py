"""The Numba kernels that change a host cache. A cache is an int64 array with the fields below.

A set is one line of tags, whose last word is the set's stamp, and one line of scores. A tag is a
row plus one. The stamp is odd while someone writes to the set, and differs afterwards. So a reader
takes no lock: it copies a row, and trusts the copy if the stamp is still the one that it saw.
"""

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from deltadeck.fingerprint.intrinsics import (
    copy,
    fetch_add,
    load32,
    load64,
    store32,
    store64,
    trailing_zeros,
)
from deltadeck.fingerprint.jit import inline, kernel
from deltadeck.serve.cache import sets
from deltadeck.serve.cache.intrinsics import acquire32, matching32, release32, swap32
from deltadeck.serve.cache.sets import EPOCH, HALF_LIFE, MOST_HITS, WHOLE

Words = NDArray[np.int64]
Bytes = NDArray[np.uint8]

WAYS = 15
STAMP, SCORES, SET_BYTES = 60, 64, 128
"""Offsets within a set."""
ROWS, WIDTH, SETS, DISK, DATA, LINES, CLOCK = range(7)
"""`LINES` is the address of the sets. `CLOCK` is that of the present weight, and of the misses."""
CACHE_FIELDS = 7

set_of, _weight_at = inline(sets.set_of), inline(sets.weight_at)


@inline
def way_of(line: int, row: int) -> int:
    """The way of a set that holds a row, or -1. The row -1 finds a free way."""
    ways = matching32(line, row + 1) & uint64((1 << WAYS) - 1)
    return int(trailing_zeros(ways) if ways else -1)


@inline
def add_hit(line: int, way: int, weight: int) -> None:
    """A race may lose a hit, which is harmless."""
    score = int64(load32(line + SCORES + 4 * way))
    if score < MOST_HITS * weight:
        store32(line + SCORES + 4 * way, uint64(score + weight))


@inline
def admit(cache: Words, row: int, source: int, weight: int) -> int:
    """Cache a row, unless another thread is writing to its set. Counts the rows that it adds."""
    number = set_of(row, cache[SETS])
    line = cache[LINES] + SET_BYTES * number
    stamp, way = acquire32(line + STAMP), way_of(line, row)
    if way >= 0:
        add_hit(line, way, weight)
    if way >= 0 or stamp & 1 or not swap32(line + STAMP, stamp, stamp + 1):
        return 0
    lowest = 1 << 62
    for way in range(WAYS):
        lowest = min(lowest, int64(load32(line + SCORES + 4 * way)) * 16 + way)
    way = lowest & 15
    copy(cache[DATA] + (number * WAYS + way) * cache[WIDTH], source, cache[WIDTH])
    store32(line + 4 * way, uint64(row + 1))
    store32(line + SCORES + 4 * way, uint64(weight))
    release32(line + STAMP, stamp + 2)
    return 1


@inline
def age(cache: Words, added: int) -> None:
    """Raise the weight of hits as rows are added, and scale all scores back once in an epoch."""
    clock, epoch = cache[CLOCK], EPOCH * HALF_LIFE * sets.WAYS * cache[SETS]
    before = fetch_add(clock + 8, uint64(added))
    ended = before // epoch != (before + added) // epoch
    store64(clock, uint64(_weight_at((before + added) % epoch, cache[SETS])))
    for number in range(cache[SETS] if ended else 0):
        for way in range(WAYS):
            score = cache[LINES] + SET_BYTES * number + SCORES + 4 * way
            store32(score, load32(score) >> uint64(EPOCH))


@kernel("void(int64[::1], int64[::1], uint8[:, ::1])")
def insert(cache: Words, ids: Words, rows: Bytes) -> None:
    """Cache rows that were fetched from a tier below."""
    weight, added = int64(load64(cache[CLOCK])), 0
    for i in range(len(ids) if cache[SETS] > 0 else 0):
        added += admit(cache, ids[i], int64(rows.ctypes.data) + i * cache[WIDTH], weight)
    if added:
        age(cache, added)


@kernel("void(int64[::1], int64[::1])")
def prefill(cache: Words, ids: Words) -> None:
    """Put rows into the free ways of a cache that nobody reads yet. Any miss displaces them."""
    width = cache[WIDTH]
    for row in ids:
        number = set_of(row, cache[SETS])
        line = cache[LINES] + SET_BYTES * number
        way = way_of(line, -1)
        if way >= 0 and row < cache[ROWS]:
            store32(line + 4 * way, uint64(row + 1))
            copy(cache[DATA] + (number * WAYS + way) * width, cache[DISK] + row * width, width)


@kernel("void(int64[::1], int64[::1], uint8[:, ::1])")
def update(cache: Words, ids: Words, rows: Bytes) -> None:
    """Replace the cached ones among some rows, which no lookup may be reading from the cache."""
    width = cache[WIDTH]
    for i in range(len(ids) if cache[SETS] else 0):
        source = int64(rows.ctypes.data) + i * width
        if cache[SETS] == WHOLE:
            copy(cache[DATA] + ids[i] * width, source, width)
            continue
        number = set_of(ids[i], cache[SETS])
        line = cache[LINES] + SET_BYTES * number
        while True:
            stamp, way = acquire32(line + STAMP), way_of(line, ids[i])
            if way < 0:
                break
            if not stamp & 1 and swap32(line + STAMP, stamp, stamp + 1):
                copy(cache[DATA] + (number * WAYS + way) * width, source, width)
                release32(line + STAMP, stamp + 2)
                break


@kernel("int64(int64[::1], int64[::1], int64[::1])")
def distinct(ids: Words, unique: Words, inverse: Words) -> int:
    """As `np.unique` with `return_inverse`, by hashing and so unsorted. Returns the count."""
    size, count = 2 * len(ids), 0
    seen = np.full(size, -1, np.int32)
    for i in range(len(ids)):
        place = set_of(ids[i], size)
        while seen[place] >= 0 and unique[seen[place]] != ids[i]:
            place = place + 1 if place + 1 < size else 0
        if seen[place] < 0:
            seen[place], unique[count] = count, ids[i]
            count += 1
        inverse[i] = seen[place]
    return count


@kernel("void(int64, int64)")
def count(address: int, amount: int) -> None:
    """Add to a counter that threads and processes share."""
    fetch_add(address, uint64(amount))
