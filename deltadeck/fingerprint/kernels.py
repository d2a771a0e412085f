"""The Numba kernels. Threads run them side by side, each taking the next piece of work.

Work is described in arrays of 64-bit words, whose fields are named below, by their byte offsets.
"""

from typing import Any

import numpy as np
from numba import int64, uint64

from deltadeck.fingerprint import hash as h
from deltadeck.fingerprint.intrinsics import (
    copy,
    fence,
    fetch_add,
    fold_multiply,
    load8,
    load32,
    load64,
    prefetch,
    scratch,
    store8,
    store32,
    store64,
    stream,
    trailing_zeros,
)
from deltadeck.fingerprint.jit import inline, parallel_kernel
from deltadeck.fingerprint.simd import GROUP_BYTES, sum_of_groups

Word = Any
"""A 64-bit machine integer, which wraps."""

# A call: the next job, how many there are, the arrays of shards and of jobs, and a flag.
CURSOR, COUNT, SHARDS, JOBS, REHASH = range(0, 40, 8)
# A shard: its addresses and geometry, then what the kernels add up for it.
DATA, STRIDE, ROW, ROWS, COLUMN, WIDTH, BLOCK_ROWS, FINGERPRINTS, DIRTY, COUNTS, ONLY = range(
    0, 88, 8
)
DIGEST, CHANGED, SHARD_BYTES = 88, 96, 104
# A scan's job: a shard's number and a block's. A gather's: a shard's number, some of its rows, and
# where they and their ids go (0 for a whole block).
SHARD, BLOCK, SCAN_BYTES = 0, 8, 16
START, STOP, ROWS_OUT, IDS_OUT, GATHER_BYTES = range(8, 48, 8)

_A_SEED, _A_STEP, _B_SEED, _B_STEP = map(np.uint64, (h.A_SEED, h.A_STEP, h.B_SEED, h.B_STEP))
_MIX_STEP, _MIX_FIRST, _MIX_SECOND = map(np.uint64, (h.MIX_STEP, h.MIX_FIRST, h.MIX_SECOND))
_AHEAD = 4096
"""How many bytes ahead of their use rows are prefetched."""
_WINDOW = 1 << 13
"""Marked rows are listed this many rows at a time."""
_WINDOW_BYTES = 4 * _WINDOW


@inline
def _field(record: int, offset: int) -> Word:
    return int64(load64(record + offset))


@inline
def _next_job(call: int, size: int) -> Word:
    """The address of a job that no other thread has, or 0 when none is left."""
    number = fetch_add(call + CURSOR, uint64(1))
    return _field(call, JOBS) + number * size if number < _field(call, COUNT) else 0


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
def _fingerprint(address: int, column: int, width: int, ahead: int) -> Word:
    total, done = uint64(0), width - width % GROUP_BYTES
    if done:
        total = sum_of_groups(address, column, done // GROUP_BYTES, ahead)
    for line in range(done, width, 64):
        prefetch(ahead + line)
    while done + 16 <= width:
        total += _pair(load64(address + done), load64(address + done + 8), uint64(column + done))
        done += 16
    if done < width:
        a = _partial_word(address + done, width - done)
        b = _partial_word(address + done + 8, width - done - 8)
        total += _pair(a, b, uint64(column + done))
    return total


@inline
def _replace(slot: int, fingerprint: Word, row: int) -> Word:
    """Store a row's fingerprint, and return what that adds to the digest."""
    z = uint64(row + 1) * _MIX_STEP
    z = (z ^ (z >> uint64(30))) * _MIX_FIRST
    z = (z ^ (z >> uint64(27))) * _MIX_SECOND
    change = fingerprint - load64(slot)
    store64(slot, fingerprint)
    return change * ((z ^ (z >> uint64(31))) | uint64(1))


@inline
def _list_flagged(flags: int, size: int, ids: int) -> int:
    """Write the positions of the flags that are set to `ids`, and return how many there are."""
    count = 0
    for base in range(0, size, 8):
        word = _partial_word(flags + base, size - base)
        while word:
            store32(ids + 4 * count, uint64(base + (trailing_zeros(word) >> 3)))
            word &= word - uint64(1)
            count += 1
    return count


@inline
def _stream_copy(target: int, source: int, size: int) -> None:
    """Copy past the cache, which spares reading the target first."""
    head = min(-target % 64, size)
    tail = head + (size - head) // 64 * 64
    copy(target, source, head)
    for at in range(head, tail, 64):
        prefetch(source + at + _AHEAD)
        stream(target + at, source + at)
    copy(target + tail, source + tail, size - tail)
    fence()


@inline
def _scan_rows(shard: int, block: int, start: int, count: int, marked: int, width: int) -> None:
    """Scan `count` rows from `start` on: all in turn, or those that `marked` lists."""
    data, stride, first_row = _field(shard, DATA), _field(shard, STRIDE), _field(shard, ROW)
    column, fingerprints, dirty = (
        _field(shard, COLUMN),
        _field(shard, FINGERPRINTS),
        _field(shard, DIRTY),
    )
    lead = min(_AHEAD // width + 1, 16)
    digest, changed, fresh = uint64(0), 0, 0
    for i in range(count):
        row = start + i
        ahead = data + row * stride + _AHEAD
        if marked:
            row = start + int64(load32(marked + 4 * i))
            later = start + int64(load32(marked + 4 * min(i + lead, count - 1)))
            ahead = data + later * stride
            prefetch(fingerprints + 8 * later)
        fingerprint = _fingerprint(data + row * stride, column, width, ahead)
        if fingerprint != load64(fingerprints + 8 * row):
            digest += _replace(fingerprints + 8 * row, fingerprint, first_row + row)
            changed += 1
            fresh += 1 - int64(load8(dirty + row))
            store8(dirty + row, uint64(1))
    if changed:
        fetch_add(_field(shard, COUNTS) + 8 * block, uint64(fresh))
        fetch_add(shard + DIGEST, digest)
        fetch_add(shard + CHANGED, uint64(changed))


@parallel_kernel
def scan(call: int) -> None:
    """Refresh the fingerprints of each block, mark the rows that differ, and count them."""
    marked = scratch(_WINDOW_BYTES)
    while True:
        job = _next_job(call, SCAN_BYTES)
        if not job:
            return
        shard, block = _field(call, SHARDS) + _field(job, SHARD) * SHARD_BYTES, _field(job, BLOCK)
        width, only = _field(shard, WIDTH), _field(shard, ONLY)
        start = block * _field(shard, BLOCK_ROWS)
        rows = min(_field(shard, BLOCK_ROWS), _field(shard, ROWS) - start)
        if only:
            for at in range(start, start + rows, _WINDOW):
                count = _list_flagged(only + at, min(_WINDOW, start + rows - at), marked)
                _scan_rows(shard, block, at, count, marked, width)
        # In a narrow row the loops cost more than the bytes, and a constant width removes them.
        elif width == 4:
            _scan_rows(shard, block, start, rows, 0, 4)
        elif width == 8:
            _scan_rows(shard, block, start, rows, 0, 8)
        elif width == 16:
            _scan_rows(shard, block, start, rows, 0, 16)
        elif width == 32:
            _scan_rows(shard, block, start, rows, 0, 32)
        elif width == 64:
            _scan_rows(shard, block, start, rows, 0, 64)
        elif width == 128:
            _scan_rows(shard, block, start, rows, 0, 128)
        else:
            _scan_rows(shard, block, start, rows, 0, width)


@parallel_kernel
def gather(call: int) -> None:
    """Copy dirty rows out and clear their marks. With REHASH, refresh their fingerprints too."""
    while True:
        job = _next_job(call, GATHER_BYTES)
        if not job:
            return
        shard = _field(call, SHARDS) + _field(job, SHARD) * SHARD_BYTES
        start, out, ids = _field(job, START), _field(job, ROWS_OUT), _field(job, IDS_OUT)
        stride, width = _field(shard, STRIDE), _field(shard, WIDTH)
        data, dirty = _field(shard, DATA) + start * stride, _field(shard, DIRTY) + start
        span = count = _field(job, STOP) - start
        if ids:
            count, lead = _list_flagged(dirty, span, ids), min(_AHEAD // width + 1, 16)
            for i in range(count):
                row = int64(load32(ids + 4 * i))
                ahead = data + int64(load32(ids + 4 * min(i + lead, count - 1))) * stride
                for line in range(0, min(width, _AHEAD), 64):
                    prefetch(ahead + line)
                copy(out + i * width, data + row * stride, width)
        elif stride == width:
            _stream_copy(out, data, count * width)
        else:
            for i in range(count):
                copy(out + i * width, data + i * stride, width)
        for i in range(span):
            store8(dirty + i, uint64(0))
        if _field(call, REHASH):
            digest, column = uint64(0), _field(shard, COLUMN)
            fingerprints, first_row = _field(shard, FINGERPRINTS), _field(shard, ROW)
            for i in range(count):
                row = start + (int64(load32(ids + 4 * i)) if ids else i)
                address = out + i * width
                fingerprint = _fingerprint(address, column, width, address + _AHEAD)
                digest += _replace(fingerprints + 8 * row, fingerprint, first_row + row)
            fetch_add(shard + DIGEST, digest)
