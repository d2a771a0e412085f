"""A block's dirty flags, one bit for each row or group, as pieces that Numba kernels inline."""

from numba import int64, uint64

from deltadeck.fingerprint.intrinsics import (
    count_ones,
    load8,
    load64,
    nonzero_bytes,
    prefetch,
    store32,
    store64,
    trailing_zeros,
)
from deltadeck.fingerprint.jit import inline
from deltadeck.fingerprint.rows import AHEAD, Word


@inline
def _lowest(count: int) -> Word:
    """A word with its lowest `count` bits set. The count may be below 0 or above 64."""
    return ~uint64(0) if count >= 64 else (uint64(1) << uint64(max(count, 0))) - uint64(1)


@inline
def size_of(count: int) -> int:
    """The bytes that so many flags take: always whole words."""
    return (count + 63) >> 6 << 3


@inline
def is_set(flags: int, number: int) -> bool:
    return bool(load64(flags + (number >> 6 << 3)) >> uint64(number & 63) & uint64(1))


@inline
def set_one(flags: int, number: int) -> Word:
    """Set a flag. Returns 1 if it was clear, and else 0."""
    address, bit = flags + (number >> 6 << 3), uint64(1) << uint64(number & 63)
    word = load64(address)
    store64(address, word | bit)
    return int64(not word & bit)


@inline
def set_from(flags: int, first: int, count: int, value: bool) -> int:
    """Of `count` flags, give `value` to those from `first` on. Returns how many are then set."""
    total = 0
    for base in range(0, count, 64):
        kept = _lowest(first - base)
        word = load64(flags + (base >> 3)) & kept | (~kept if value else uint64(0))
        word &= _lowest(count - base)
        store64(flags + (base >> 3), word)
        total += count_ones(word)
    return total


@inline
def word_of_marks(marks: int, count: int) -> Word:
    """The first 64 of `count` marks, which take a byte each, as a word of flags."""
    if count >= 64:
        return nonzero_bytes(marks)
    word = uint64(0)
    for i in range(count):
        word |= uint64(load8(marks + i) != 0) << uint64(i)
    return word


@inline
def add_marks(flags: int, marks: int, count: int) -> int:
    """Set the flags of the rows that are marked. Returns how many of them were clear."""
    added = 0
    for base in range(0, count, 64):
        prefetch(marks + base + AHEAD)
        old, new = load64(flags + (base >> 3)), word_of_marks(marks + base, count - base)
        store64(flags + (base >> 3), old | new)
        added += count_ones(new & ~old)
    return added


@inline
def list_word(word: Word, base: int, ids: int) -> int:
    """Write `base` plus the position of each set bit to `ids`. Returns the address after them."""
    while word:
        store32(ids, uint64(base + trailing_zeros(word)))
        word &= word - uint64(1)
        ids += 4
    return ids
