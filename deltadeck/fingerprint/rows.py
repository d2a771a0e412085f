"""The row hash on bare addresses, as pieces that Numba kernels inline."""

from typing import Any

import numpy as np
from numba import uint64

from deltadeck.fingerprint import hash as h
from deltadeck.fingerprint.intrinsics import (
    copy,
    fold_multiply,
    load8,
    load32,
    load64,
    prefetch,
    store64,
    stream64,
)
from deltadeck.fingerprint.jit import inline
from deltadeck.fingerprint.simd import GROUP_BYTES, stream_groups, sum_of_groups

Word = Any
"""A 64-bit machine integer, which wraps."""

AHEAD = 4096
"""How many bytes ahead of their use rows are prefetched."""

_A_SEED, _A_STEP, _B_SEED, _B_STEP = map(np.uint64, (h.A_SEED, h.A_STEP, h.B_SEED, h.B_STEP))
_MIX_STEP, _MIX_FIRST, _MIX_SECOND = map(np.uint64, (h.MIX_STEP, h.MIX_FIRST, h.MIX_SECOND))


@inline
def _partial_word(address: int, size: int) -> Word:
    if size >= 8:
        return load64(address)
    word, done = (load32(address), 4) if size >= 4 else (uint64(0), 0)
    for byte in range(done, size):
        word |= load8(address + byte) << uint64(8 * byte)
    return word


@inline
def _pair(a: Word, b: Word, x: Word) -> Word:
    return fold_multiply(a ^ (_A_SEED + x * _A_STEP), b ^ (_B_SEED + x * _B_STEP))


@inline
def _last_pair(address: int, column: int, size: int) -> Word:
    """What 1 to 16 bytes at the end of a row add to its fingerprint."""
    a, b = _partial_word(address, size), _partial_word(address + 8, size - 8)
    return _pair(a, b, uint64(column))


@inline
def _pairs(address: int, column: int, count: int) -> Word:
    total = uint64(0)
    for at in range(0, 16 * count, 16):
        total += _pair(load64(address + at), load64(address + at + 8), uint64(column + at))
    return total


@inline
def fingerprint(address: int, column: int, width: int, ahead: int) -> Word:
    """The fingerprint of one row. Prefetches as many bytes from `ahead`."""
    total, done = uint64(0), width - width % GROUP_BYTES
    if done:
        total = sum_of_groups(address, column, done // GROUP_BYTES, ahead)
    # No loop takes the rest: its few turns would cost more than their bytes.
    if done + 64 <= width:
        prefetch(ahead + done)
        total += _pairs(address + done, column + done, 4)
        done += 64
    if done == width:
        return total
    prefetch(ahead + done)
    if done + 32 <= width:
        total += _pairs(address + done, column + done, 2)
        done += 32
    if done + 16 <= width:
        total += _pairs(address + done, column + done, 1)
        done += 16
    if done < width:
        total += _last_pair(address + done, column + done, width - done)
    return total


@inline
def _move_pair(target: int, source: int, column: int, streaming: bool) -> Word:
    a, b = load64(source), load64(source + 8)
    if streaming:
        stream64(target, a)
        stream64(target + 8, b)
    else:
        store64(target, a)
        store64(target + 8, b)
    return _pair(a, b, uint64(column))


@inline
def copy_and_fingerprint(
    target: int, source: int, column: int, width: int, ahead: int, streaming: bool
) -> Word:
    """Copy one row, and return the fingerprint of the copy. The source is read only once.

    `streaming` writes past the cache, which spares reading the target first. It needs a target and
    a width that are multiples of 8, and a `fence` afterwards.
    """
    total, done = uint64(0), 0
    if streaming and width >= GROUP_BYTES and not target & 63:
        done = width - width % GROUP_BYTES
        total = stream_groups(target, source, column, done // GROUP_BYTES, ahead)
    while done + 64 <= width:
        prefetch(ahead + done)
        for at in (done, done + 16, done + 32, done + 48):
            total += _move_pair(target + at, source + at, column + at, streaming)
        done += 64
    prefetch(ahead + width - 1)
    while done + 16 <= width:
        total += _move_pair(target + done, source + done, column + done, streaming)
        done += 16
    if done == width:
        return total
    if streaming:
        word = load64(source + done)
        stream64(target + done, word)
        return total + _pair(word, uint64(0), uint64(column + done))
    copy(target + done, source + done, width - done)
    return total + _last_pair(target + done, column + done, width - done)


@inline
def row_key(row: int) -> Word:
    """What the fingerprint of this row of the whole table is multiplied by in the digest."""
    z = uint64(row + 1) * _MIX_STEP
    z = (z ^ (z >> uint64(30))) * _MIX_FIRST
    z = (z ^ (z >> uint64(27))) * _MIX_SECOND
    return (z ^ (z >> uint64(31))) | uint64(1)


@inline
def replace_fingerprint(slot: int, new: Word, row: int) -> Word:
    """Store a row's fingerprint, and return what that adds to the digest."""
    change = new - load64(slot)
    store64(slot, new)
    return change * row_key(row)


@inline
def _share(address: int, first_row: int, count: int, width: int) -> Word:
    total = uint64(0)
    for i in range(count):
        total += _last_pair(address + i * width, 0, width) * row_key(first_row + i)
    return total


@inline
def share_of_digest(address: int, first_row: int, count: int, width: int) -> Word:
    """What some adjacent elements of a flat tensor add to its digest."""
    # A constant width removes the branches, which cost more than the hash.
    if width == 2:
        return _share(address, first_row, count, 2)
    if width == 4:
        return _share(address, first_row, count, 4)
    if width == 8:
        return _share(address, first_row, count, 8)
    return _share(address, first_row, count, width)
