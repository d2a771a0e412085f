"""The lookup kernel: from raw ids to rows or their pooled sums, with no lock and without the GIL.

It works on a block of ids at a time, in passes that each prefetch for the next. A table is an int64
array, with the fields of its host cache and then those named below.
"""

from array import array
from typing import Any

import numpy as np
from numba import carray, int64, uint64

from deltadeck.fingerprint import parallel
from deltadeck.fingerprint.intrinsics import copy, fetch_add, load32, load64, prefetch
from deltadeck.fingerprint.jit import inline, kernel, parallel_kernel
from deltadeck.serve.cache.host_kernels import (
    CACHE_FIELDS,
    CLOCK,
    DATA,
    DISK,
    LINES,
    ROWS,
    SCORES,
    SET_BYTES,
    SETS,
    STAMP,
    WAYS,
    WIDTH,
    Bytes,
    Words,
    add_hit,
    admit,
    age,
    set_of,
    way_of,
)
from deltadeck.serve.cache.intrinsics import (
    AHEAD,
    acquire32,
    finish_loads,
    in_memory,
    pointer,
    pool_bag,
)
from deltadeck.serve.cache.key_kernels import UNUSABLE, home, value_of
from deltadeck.serve.cache.sets import WHOLE

KIND, DEFAULT, COUNTERS, PATCH_ROWS, PATCH, KEYS, NEW_KEYS, FIELDS = (
    CACHE_FIELDS + offset for offset in (0, 1, 2, 3, 4, 6, 8, 10)
)
"""`PATCH`, `KEYS` and `NEW_KEYS` are each the address of an index and its size, or zeros.

`PATCH` finds the rows that the cache and the file may still lack, among `PATCH_ROWS`. `NEW_KEYS`
goes before `KEYS`, and holds the raw ids that it may still lack.
"""
GPU_COUNT, HOST_COUNT, SHARED_COUNT, DISK_COUNT, DEFAULT_COUNT = range(0, 40, 8)
"""Offsets from `COUNTERS`."""

HIT, MISS, OUTSIDE = range(3)
"""What became of an id. One that is outside the table gets the default row."""
READ, READ_IF_IN_MEMORY, GIVE_UP, SKIP = range(4)
"""What a miss does. With `SKIP` its row is left for the caller to fill."""
UNPOOLED, SUM, MEAN = range(3)
GAVE_UP, BAD_OFFSETS = -(1 << 40), -(1 << 52)
"""Results that stay apart from each other, and from counts, when those of threads are added."""

_BLOCK = 256
_SAMPLE = 8
_MOST_CHECKS = 64
"""Asking the kernel about more misses than this costs more than handing the call to a thread."""
_ARGUMENTS = (
    "int64[::1], int64[::1], uint8[:, ::1], uint8[::1], int64, int64, int64[::1], uint8[::1], int64"
)


@inline
def _prefetch_homes(buckets: int, count: int, keys: Words, size: int, homes: Words) -> None:
    for i in range(size):
        homes[i] = number = home(count, keys[i])
        prefetch(buckets + 64 * number)


@inline
def _translate(table: Words, ids: Words, size: int, rows: Words, homes: Words) -> None:
    """Find each id's row. One with none gets a row outside the table."""
    # Each id is read once, since the caller's other threads may write to them.
    copy(int64(rows.ctypes.data), int64(ids.ctypes.data), 8 * size)
    buckets, count = table[KEYS], table[KEYS + 1]
    changes, changed = table[NEW_KEYS], table[NEW_KEYS + 1]
    if not buckets:
        return
    _prefetch_homes(buckets, count, rows, size, homes)
    for i in range(size if changes else 0):
        prefetch(changes + 64 * home(changed, rows[i]))
    for i in range(size):
        value = value_of(changes, changed, rows[i], home(changed, rows[i])) if changes else 0
        value = value or value_of(buckets, count, rows[i], homes[i])
        rows[i] = value - 1 if value < UNUSABLE else -1


@inline
def _probe(table: Words, scratch: Words, size: int, fates: Bytes, scoring: bool) -> int:
    """Find each row in the cache's sets, and note its set's address and stamp.

    A miss gets its address in the file. Counts the misses.
    """
    rows, sources, lines, stamps = scratch[0], scratch[1], scratch[2], scratch[3]
    width, count, data, disk = table[WIDTH], table[SETS], table[DATA], table[DISK]
    first_line, weight, misses = table[LINES], int64(load64(table[CLOCK])), 0
    for i in range(size):
        lines[i] = set_of(rows[i], count)
    for i in range(-2 * AHEAD, size):
        if i + 2 * AHEAD < size:
            prefetch(first_line + SET_BYTES * lines[i + 2 * AHEAD])
            if scoring:
                prefetch(first_line + SET_BYTES * lines[i + 2 * AHEAD] + SCORES)
        if i < 0:
            continue
        row, number = rows[i], lines[i]
        line = first_line + SET_BYTES * number
        stamps[i] = stamp = acquire32(line + STAMP)
        way = way_of(line, row)
        if way < 0 or stamp & 1:
            sources[i], lines[i], fates[i] = disk + row * width, 0, MISS
            misses += 1
            continue
        sources[i], lines[i] = data + (number * WAYS + way) * width, line
        if scoring:
            add_hit(line, way, weight)
    return misses


@inline
def _locate(
    table: Words, scratch: Words, size: int, fates: Bytes, scoring: bool
) -> tuple[int, int]:
    """Find each row's address. Counts the misses, and the rows outside the table."""
    rows, sources, lines, homes = scratch[0], scratch[1], scratch[2], scratch[4]
    width, count, limit = table[WIDTH], table[SETS], uint64(table[ROWS])
    patch, buckets, fate = table[PATCH], table[PATCH + 1], HIT if count else MISS
    misses, outside = size * fate, 0
    if patch:
        _prefetch_homes(patch, buckets, rows, size, homes)
    for i in range(size):
        fates[i] = fate
    for i in range(size):
        outside += uint64(rows[i]) >= limit
    if count > 0:
        misses = _probe(table, scratch, size, fates, scoring)
    else:
        first = table[DATA] if count == WHOLE else table[DISK]
        for i in range(size):
            sources[i] = first + rows[i] * width
    for i in range(size if patch or outside else 0):
        place = value_of(patch, buckets, rows[i], homes[i]) if patch else 0
        if place or uint64(rows[i]) >= limit:
            misses -= fates[i] == MISS
            sources[i] = table[PATCH_ROWS] + (place - 1) * width if place else table[DEFAULT]
            lines[i], fates[i] = 0, HIT if place else OUTSIDE
    return misses, outside


@inline
def _outlived_one_write(line: int, row: int, stamp: int) -> bool:
    """True if a set has had a single write since that stamp, and it was to another row."""
    kept = acquire32(line + STAMP) == stamp + 2 and way_of(line, row) >= 0
    finish_loads()
    return bool(kept and int64(load32(line + STAMP)) == stamp + 2)


@inline
def _recheck(table: Words, scratch: Words, size: int, fates: Bytes) -> int:
    """Make a miss of each hit that may have been overwritten since it was found, and count them."""
    rows, sources, lines, stamps = scratch[0], scratch[1], scratch[2], scratch[3]
    finish_loads()
    lost = 0
    for i in range(size if table[SETS] > 0 else 0):
        if not lines[i] or int64(load32(lines[i] + STAMP)) == stamps[i]:
            continue
        if not _outlived_one_write(lines[i], rows[i], stamps[i]):
            sources[i], lines[i], fates[i] = table[DISK] + rows[i] * table[WIDTH], 0, MISS
            lost += 1
    return lost


@inline
def _prefetch_row(source: int, width: int) -> None:
    for line in range(0, min(width, 512), 64):
        prefetch(source + line)


@kernel(f"int64({_ARGUMENTS})")
def lookup(
    table: Words,
    ids: Words,
    out: Bytes,
    fates: Bytes,
    on_miss: int,
    pooling: int,
    offsets: Words,
    weights: Bytes,
    cursor: int,
) -> int:
    """Fill `out` with a row for each id, or for each bag, and `fates` with what became of each id.

    Returns the number of ids that are outside or were skipped, or `GAVE_UP` or `BAD_OFFSETS`.
    Threads may share a call: each takes its next block from the word at `cursor`, if that is not 0.
    """
    width, count, bags = table[WIDTH], len(ids), len(out)
    step = max(_BLOCK * bags // max(count, 1), 1) if pooling else _BLOCK
    bounds = np.empty(min(step, bags) + 1, np.int64)
    # For each id of a block: its row, that row's address, its set and stamp, and a bucket.
    scratch = np.empty((5, min(2 * _BLOCK, count) + AHEAD), np.int64)
    seen = missed = outside = misses = blocks = 0
    first = -step
    while True:
        first = fetch_add(cursor, uint64(step)) if cursor else first + step
        here = min(step, bags - first)
        if here <= 0:
            break
        start, size = first, here
        if pooling:
            for b in range(here + 1):
                bounds[b] = offsets[first + b] if first + b < len(offsets) else count
                if not (bounds[b - 1] if b else 0) <= bounds[b] <= (count if first + b else 0):
                    return BAD_OFFSETS
            start, size = bounds[0], bounds[here] - bounds[0]
            if size + AHEAD > scratch.shape[1]:
                scratch = np.empty((5, size + AHEAD), np.int64)
        rows, sources = scratch[0], scratch[1]
        fate, target = fates[start:], int64(out.ctypes.data) + first * width
        _translate(table, ids[start:], size, rows, scratch[4])
        # Scores matter only to evictions, so while nothing is missed a sample of the hits will do.
        scoring, blocks = misses > 0 or blocks % _SAMPLE == 0, blocks + 1
        misses, beyond = _locate(table, scratch, size, fate, scoring)
        seen, outside, lost = seen + size, outside + beyond, 0
        while True:
            misses += lost
            if misses and on_miss != READ:
                if on_miss == GIVE_UP or (on_miss != SKIP and missed + misses > _MOST_CHECKS):
                    return GAVE_UP
                for i in range(size):
                    if fate[i] == MISS and on_miss == SKIP:
                        sources[i] = table[DEFAULT]
                    elif fate[i] == MISS and not in_memory(sources[i], width):
                        return GAVE_UP
            for i in range(min(AHEAD, size)):
                _prefetch_row(sources[i], width)
            for b in range(here if pooling else 0):
                at, length = bounds[b] - start, bounds[b + 1] - bounds[b]
                scale = int64(weights.ctypes.data) + bounds[b] * (8 if table[KIND] == 1 else 4)
                addresses, divisor = int64(sources.ctypes.data) + 8 * at, length * (pooling == MEAN)
                scale = scale if len(weights) else 0
                pool_bag(table[KIND], target + b * width, addresses, scale, length, width, divisor)
            for i in range(0 if pooling else size):
                if i + AHEAD < size:
                    _prefetch_row(sources[i + AHEAD], width)
                copy(target + i * width, sources[i], width)
            lost = _recheck(table, scratch, size, fate)
            if not lost:
                break
        missed += misses
        if misses and on_miss != SKIP and table[SETS] > 0:
            weight, added = int64(load64(table[CLOCK])), 0
            for i in range(size):
                if fate[i] == MISS:
                    added += admit(table, rows[i], sources[i], weight)
            age(table, added)
    if table[COUNTERS]:
        fetch_add(table[COUNTERS] + HOST_COUNT, uint64(seen - missed - outside))
        if missed and on_miss != SKIP:
            fetch_add(table[COUNTERS] + DISK_COUNT, uint64(missed))
    return outside + missed * (on_miss == SKIP)


@inline
def _array(address: int, shape: Any, dtype: Any) -> Any:
    return carray(pointer(address), shape, dtype)


@kernel("int64(int64[::1], int64, int64, int64, int64, int64, int64, int64)")
def lookup_at(
    table: Words, ids: int, count: int, out: int, bags: int, pooling: int, offsets: int, bounds: int
) -> int:
    """As `lookup`, with no weights, for callers that have addresses sooner than arrays."""
    rows, fates = _array(out, (bags, table[WIDTH]), np.uint8), np.empty(count, np.uint8)
    given, starts = _array(ids, count, np.int64), _array(offsets, bounds, np.int64)
    return int(lookup(table, given, rows, fates, READ, pooling, starts, fates[:0], 0))


@parallel_kernel
def lookup_together(address: int) -> None:
    """The words at `address` are a cursor, the result, and `lookup`'s arguments and their sizes."""
    call = _array(address, 14, np.int64)
    table, ids = _array(call[2], FIELDS, np.int64), _array(call[3], call[4], np.int64)
    out = _array(call[5], (call[6], table[WIDTH]), np.uint8)
    fates, on_miss, pooling = _array(call[7], len(ids), np.uint8), call[8], call[9]
    offsets, weights = _array(call[10], call[11], np.int64), _array(call[12], call[13], np.uint8)
    result = lookup(table, ids, out, fates, on_miss, pooling, offsets, weights, address)
    fetch_add(address + 8, uint64(result))


def lookup_shared(threads: int, *words: int) -> int:
    """Run `lookup` on several threads, given each argument's address and size."""
    call = array("q", (0, 0, *words))
    parallel.run(lookup_together, call.buffer_info()[0], threads)
    return call[1]


@kernel("void(int64[::1], int64[::1], int64[::1])")
def translate(table: Words, ids: Words, rows: Words) -> None:
    """Find the row of each raw id, or -1."""
    homes = np.empty(_BLOCK, np.int64)
    for start in range(0, len(ids), _BLOCK):
        _translate(table, ids[start:], min(_BLOCK, len(ids) - start), rows[start:], homes)
