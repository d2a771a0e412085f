"""The host cache's Numba kernels. A cache is an int64 array, whose fields are named below."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, int64, types, uint64
from numba.extending import intrinsic
from numpy.typing import NDArray

from deltadeck.fingerprint.intrinsics import (
    copy,
    fetch_add,
    load32,
    load64,
    prefetch,
    store32,
    trailing_zeros,
)
from deltadeck.fingerprint.jit import inline, kernel, parallel_kernel
from deltadeck.serve.cache import sets
from deltadeck.serve.cache.sets import EPOCH, HALF_LIFE, MOST_HITS, WAYS, WHOLE

Words = NDArray[np.int64]
Bytes = NDArray[np.uint8]

ROWS, WIDTH, SETS, DISK, DATA, TAGS, SCORES, WEIGHT, MISSES = range(9)
# The rows that the table's file may still lack.
PATCH_COUNT, PATCH_IDS, PATCH_ROWS = range(9, 12)
FIELDS = 12
# What became of an id.
HIT, MISS, OUTSIDE = range(3)

# A `gather` that threads share: its arguments, then the next block and what they have counted.
CACHE, IDS, COUNT, OUT, FATES, DEEP, CURSOR, MISSED, BEYOND = range(9)

_BLOCK = 256
_AHEAD = 8
_set_of, _weight_at = inline(sets.set_of), inline(sets.weight_at)


@intrinsic
def _matching_ways(_: Any, tags: Any, tag: Any) -> Any:
    """A bit for each tag of a set that equals `tag`, by one vector comparison."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        vector = ir.VectorType(word, WAYS)
        held = builder.load(builder.inttoptr(args[0], vector.as_pointer()), align=4)
        one = builder.insert_element(vector(None), builder.trunc(args[1], word), word(0))
        equal = builder.icmp_signed("==", held, builder.shuffle_vector(one, one, vector(None)))
        return builder.zext(builder.bitcast(equal, ir.IntType(WAYS)), ir.IntType(64))

    return types.uint64(types.int64, types.int64), emit


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@inline
def _slot(tags: int, count: int, row: int) -> int:
    """Where a cache of `count` sets holds a row, or -1. A tag is its row plus one."""
    if count <= 0:
        return row if count == WHOLE else -1
    first = _set_of(row, count) * WAYS
    ways = _matching_ways(tags + 4 * first, row + 1)
    return first + trailing_zeros(ways) if ways else -1


@inline
def _on_disk(cache: Words, row: int) -> Any:
    low, high = 0, cache[PATCH_COUNT]
    while low < high:
        middle = (low + high) >> 1
        found = int64(load64(cache[PATCH_IDS] + 8 * middle))
        if found == row:
            return cache[PATCH_ROWS] + middle * cache[WIDTH]
        low, high = (middle + 1, high) if found < row else (low, middle)
    return cache[DISK] + row * cache[WIDTH]


@kernel("UniTuple(int64, 2)(int64[::1], int64[::1], int64, uint8[::1], boolean, int64)")
def gather(cache: Words, ids: Words, out: int, fates: Bytes, deep: bool, cursor: int) -> Any:
    """Copy the cached rows, and with `deep` the others too. Counts misses, and ids outside.

    Threads may share a call: each takes its next block from the word at `cursor`, if that is not 0.
    """
    rows, width, count, data = cache[ROWS], cache[WIDTH], cache[SETS], cache[DATA]
    tags, scores, weight = cache[TAGS], cache[SCORES], cache[WEIGHT]
    sources = np.empty(min(_BLOCK, len(ids)), np.int64)
    misses, outside, start = 0, 0, -_BLOCK
    while True:
        start = fetch_add(cursor, uint64(_BLOCK)) if cursor else start + _BLOCK
        size = min(_BLOCK, len(ids) - start)
        if size <= 0:
            return misses, outside
        for i in range(size if count > 0 else 0):
            line = 4 * WAYS * _set_of(ids[start + i], count)
            prefetch(tags + line)
            prefetch(scores + line)
        for i in range(size):
            row = ids[start + i]
            if row < 0 or row >= rows:
                sources[i], fates[start + i] = 0, OUTSIDE
                outside += 1
                continue
            slot = _slot(tags, count, row)
            if slot < 0:
                sources[i] = _on_disk(cache, row) if deep else 0
                fates[start + i] = MISS
                misses += 1
                continue
            sources[i], fates[start + i] = data + slot * width, HIT
            if count > 0:
                score = int64(load32(scores + 4 * slot))
                if score < MOST_HITS * weight:
                    store32(scores + 4 * slot, uint64(score + weight))
        target = out + start * width
        for i in range(-_AHEAD, size):
            if i + _AHEAD < size:
                for line in range(0, min(width, 512), 64):
                    prefetch(sources[i + _AHEAD] + line)
            if i >= 0 and sources[i]:
                copy(target + i * width, sources[i], width)


@parallel_kernel
def gather_together(address: int) -> None:
    call = carray(_pointer(address), BEYOND + 1, np.int64)
    cache = carray(_pointer(call[CACHE]), FIELDS, np.int64)
    ids = carray(_pointer(call[IDS]), call[COUNT], np.int64)
    fates = carray(_pointer(call[FATES]), call[COUNT], np.uint8)
    misses, outside = gather(cache, ids, call[OUT], fates, call[DEEP] != 0, address + 8 * CURSOR)
    fetch_add(address + 8 * MISSED, uint64(misses))
    fetch_add(address + 8 * BEYOND, uint64(outside))


@kernel("void(int64[::1], int64[::1], uint8[::1], int64)")
def admit(cache: Words, ids: Words, fates: Bytes, rows: int) -> None:
    """Cache the rows that were missed: from the disk, or from `rows`, which lie as `ids` do."""
    count, width, tags, scores = cache[SETS], cache[WIDTH], cache[TAGS], cache[SCORES]
    if count <= 0:
        return
    for i in range(len(ids)):
        row = ids[i]  # Checked again: the caller's other threads may have written to the ids.
        if fates[i] != MISS or not 0 <= row < cache[ROWS]:
            continue
        slot, score = _slot(tags, count, row), 0
        if slot >= 0:
            score = min(int64(load32(scores + 4 * slot)), MOST_HITS * cache[WEIGHT])
        else:
            first, lowest = _set_of(row, count) * WAYS, 1 << 62
            for way in range(WAYS):
                lowest = min(lowest, int64(load32(scores + 4 * (first + way))) * WAYS + way)
            slot = first + lowest % WAYS
            source = rows + i * width if rows else _on_disk(cache, row)
            copy(cache[DATA] + slot * width, source, width)
            store32(tags + 4 * slot, uint64(row + 1))
            cache[MISSES] += 1
        store32(scores + 4 * slot, uint64(score + cache[WEIGHT]))
    if cache[MISSES] >= EPOCH * HALF_LIFE * WAYS * count:
        for slot in range(count * WAYS):
            store32(scores + 4 * slot, load32(scores + 4 * slot) >> uint64(EPOCH))
        cache[MISSES] = 0
    cache[WEIGHT] = _weight_at(cache[MISSES], count)


@kernel("int64(int64[::1], int64, int64, int64)")
def serve(cache: Words, address: int, count: int, out: int) -> int:
    """`gather` and `admit` in one call. Counts the misses, or gives -1 if an id is outside."""
    ids, fates = np.empty(count, np.int64), np.empty(count, np.uint8)
    copy(int64(ids.ctypes.data), address, 8 * count)
    misses, outside = gather(cache, ids, out, fates, True, 0)
    if outside:
        return -1
    if misses:
        admit(cache, ids, fates, 0)
    return int(misses)


@kernel("void(int64[::1])")
def prefill(cache: Words) -> None:
    """Fill an empty cache with the table's first rows, which any miss will displace."""
    count, width = cache[SETS], cache[WIDTH]
    for row in range(min(count * WAYS, cache[ROWS])):
        first = _set_of(row, count) * WAYS
        empty = _matching_ways(cache[TAGS] + 4 * first, 0)
        if empty:
            slot = first + trailing_zeros(empty)
            store32(cache[TAGS] + 4 * slot, uint64(row + 1))
            copy(cache[DATA] + slot * width, cache[DISK] + row * width, width)


@kernel("void(int64[::1], int64[::1], uint8[:, ::1])")
def update(cache: Words, ids: Words, rows: Bytes) -> None:
    width = cache[WIDTH]
    for i in range(len(ids)):
        slot = _slot(cache[TAGS], cache[SETS], ids[i])
        if slot >= 0:
            copy(cache[DATA] + slot * width, int64(rows.ctypes.data) + i * width, width)


@kernel("int64(int64[::1], int64[::1], int64[::1])")
def distinct(ids: Words, unique: Words, inverse: Words) -> int:
    """As `np.unique` with `return_inverse`, by hashing and so unsorted. Returns the count."""
    size, count = 2 * len(ids), 0
    seen = np.full(size, -1, np.int32)
    for i in range(len(ids)):
        place = _set_of(ids[i], size)
        while seen[place] >= 0 and unique[seen[place]] != ids[i]:
            place = place + 1 if place + 1 < size else 0
        if seen[place] < 0:
            seen[place], unique[count] = count, ids[i]
            count += 1
        inverse[i] = seen[place]
    return count
