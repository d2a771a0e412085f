"""The Numba kernels of a hash index from int64 keys to rows: one writer, and readers with no lock.

A bucket is one cache line: five keys, five values, and a count of the keys that found it full and
went on to the next. A value is 0 in a free slot. Otherwise it is the exclusive or of `row + 1` over
the rows that have the key, with `UNUSABLE` set unless there is exactly one. So a row can be taken
out again, and a key that several rows share, as free rows do, finds none of them.
"""

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from deltadeck.fingerprint.intrinsics import (
    load32,
    load64,
    prefetch,
    store32,
    store64,
    trailing_zeros,
)
from deltadeck.fingerprint.jit import inline, kernel
from deltadeck.serve.cache.intrinsics import AHEAD, acquire32, finish_loads, matching64, release32

Words = NDArray[np.int64]

SLOTS = 5
UNUSABLE = 1 << 31
BUCKETS, SIZE, COUNTS = range(3)
"""An index is three words: its buckets' address and number, and the address of a count a slot."""
_VALUES, _PASSED = 40, 60


@inline
def home(size: int, key: int) -> int:
    mixed = uint64(key) * uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> uint64(32))) * uint64(0xD6E8FEB86659FD93)
    return int(int64((mixed >> uint64(32)) * uint64(size) >> uint64(32)))


@inline
def _search(buckets: int, size: int, key: int, number: int) -> tuple[int, int]:
    """The slot of a key whose home is the bucket `number`, and its value. Or -1 and 0."""
    for _ in range(size):
        line = buckets + 64 * number
        matches = matching64(line, key) & uint64((1 << SLOTS) - 1)
        while matches:
            slot = trailing_zeros(matches)
            finish_loads()
            value = acquire32(line + _VALUES + 4 * slot)
            # A free slot keeps its last key, and the writer may have just given it to another.
            if value and int64(load64(line + 8 * slot)) == key:
                return number * SLOTS + slot, value
            matches &= matches - uint64(1)
        if not load32(line + _PASSED):
            break
        number = number + 1 if number + 1 < size else 0
    return -1, 0


@inline
def value_of(buckets: int, size: int, key: int, number: int) -> int:
    return int(_search(buckets, size, key, number)[1])


@inline
def _line(index: Words, slot: int) -> int:
    return int(index[BUCKETS] + 64 * (slot // SLOTS))


@inline
def _find(index: Words, key: int) -> tuple[int, int, int]:
    """A key's slot, its value, and the number of rows that have it."""
    slot, value = _search(index[BUCKETS], index[SIZE], key, home(index[SIZE], key))
    return slot, value, int64(load32(index[COUNTS] + 4 * slot)) if value else 0


@inline
def _put(index: Words, slot: int, key: int, value: int, count: int) -> None:
    """Set a key's slot, or with -1 give it a free one. There must be one."""
    number = home(index[SIZE], key)
    while slot < 0:
        line = index[BUCKETS] + 64 * number
        for place in range(SLOTS):
            if not load32(line + _VALUES + 4 * place):
                slot = number * SLOTS + place
                store64(line + 8 * place, uint64(key))
                break
        else:
            store32(line + _PASSED, load32(line + _PASSED) + uint64(1))
            number = number + 1 if number + 1 < index[SIZE] else 0
    store32(index[COUNTS] + 4 * slot, uint64(count))
    release32(_line(index, slot) + _VALUES + 4 * (slot % SLOTS), value)


@inline
def _remove(index: Words, slot: int, key: int) -> None:
    release32(_line(index, slot) + _VALUES + 4 * (slot % SLOTS), 0)
    number = home(index[SIZE], key)
    while number != slot // SLOTS:
        passed = index[BUCKETS] + 64 * number + _PASSED
        store32(passed, load32(passed) - uint64(1))
        number = number + 1 if number + 1 < index[SIZE] else 0


@kernel("void(int64[::1], int64[::1], int64[::1], int64[::1], int64)")
def toggle(index: Words, base: Words, keys: Words, rows: Words, sign: int) -> None:
    """Add pairs of a key and a row, or with -1 take them out. A new key starts as in `base`."""
    for i in range(len(keys)):
        if i + AHEAD < len(keys):
            number = home(index[SIZE], keys[i + AHEAD])
            prefetch(index[BUCKETS] + 64 * number)
            prefetch(index[COUNTS] + 4 * SLOTS * number)
            prefetch(base[BUCKETS] + 64 * home(base[SIZE], keys[i + AHEAD]))
        slot, value, count = _find(index, keys[i])
        if slot < 0:
            _, value, count = _find(base, keys[i])
        value, count = (value & ~UNUSABLE) ^ (rows[i] + 1), count + sign
        _put(index, slot, keys[i], value if count == 1 else value | UNUSABLE, count)


@kernel("void(int64[::1], int64[::1])")
def apply(index: Words, changes: Words) -> None:
    """Give each key of `changes` its entry there. Readers may look up all other keys meanwhile."""
    for adding in (False, True):  # Removals first, to make room.
        for source in range(changes[SIZE] * SLOTS):
            line, place = _line(changes, source), source % SLOTS
            value, key = int64(load32(line + _VALUES + 4 * place)), int64(load64(line + 8 * place))
            count = int64(load32(changes[COUNTS] + 4 * source))
            if value and adding == (count > 0):
                slot = _find(index, key)[0]
                if adding:
                    _put(index, slot, key, value, count)
                elif slot >= 0:
                    _remove(index, slot, key)
