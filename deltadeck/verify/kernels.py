"""The Numba kernel that lays stored chunks into memory, and hashes each row as it passes.

Nothing has checked the stored bytes yet, so no id in them may steer a write out of its range.
"""

from typing import Any

import numpy as np
from numba import int64, uint64

from deltadeck.fingerprint.intrinsics import fence, load32, load64, prefetch, store64
from deltadeck.fingerprint.jit import inline, kernel
from deltadeck.fingerprint.rows import AHEAD, Word, copy_and_fingerprint, fingerprint, row_key

# A job is one chunk. Its first fields describe its shard, in memory and in the table.
DATA, STRIDE, FINGERPRINTS, ROW, ROWS, COLUMN, WIDTH, BLOCK_ROWS, BASES = range(9)
# BASES is the address of each block's ORDER, that of its newest dense chunk.
OBJECT, OFFSET, START, STOP, COUNT, SPARSE, SHARD, ORDER, SOURCE, DIGEST, FIELDS = range(9, 20)

_LEAD = 12
"""How many rows ahead of a sparse chunk's writes their targets are prefetched."""


@inline
def _lay_block(job: Any, width: int) -> Word:
    """A dense chunk. The rows that its block has gained since are hashed as they lie."""
    start, source, stride, column = job[START], job[SOURCE], job[STRIDE], job[COLUMN]
    target, first = job[DATA] + start * stride, job[ROW] + start
    slots = job[FINGERPRINTS] + 8 * start if job[FINGERPRINTS] else 0
    rows = min(job[BLOCK_ROWS], job[ROWS] - start)
    copied = 0 if source == target else min(job[COUNT], rows)
    streaming, digest = (target | stride | width) % 8 == 0, uint64(0)
    for i in range(rows):
        at, out_of = target + i * stride, source + i * width
        if i < copied:
            new = copy_and_fingerprint(at, out_of, column, width, out_of + AHEAD, streaming)
        else:
            new = fingerprint(at, column, width, at + AHEAD)
        if slots:
            store64(slots + 8 * i, new)
        digest += new * row_key(first + i)
    return digest


@inline
def _lay_rows(job: Any) -> Word:
    """A sparse chunk. Returns what it changes in the digest."""
    start, source, stride, column = job[START], job[SOURCE], job[STRIDE], job[COLUMN]
    data, slots, width, count = job[DATA], job[FINGERPRINTS], job[WIDTH], job[COUNT]
    ids, end = source + (count * width + 7) // 8 * 8 + 8, min(job[STOP], job[ROWS])
    # Part of a cache line is written faster through the cache.
    streaming = slots != 0 and (data | stride | width) % 64 == 0
    digest, block_end, hidden, previous = uint64(0), 0, False, -1
    for i in range(count):
        row = start + int64(load32(ids + 4 * i))
        if not previous < row < end:
            break
        previous = row
        if row >= block_end:
            block = row // job[BLOCK_ROWS]
            block_end = (block + 1) * job[BLOCK_ROWS]
            hidden = int64(load64(job[BASES] + 8 * block)) > job[ORDER]
        if hidden:
            continue
        later = start + int64(load32(ids + 4 * min(i + _LEAD, count - 1)))
        at, out_of = data + row * stride, source + i * width
        if slots:
            prefetch(slots + 8 * later)
            if not streaming:
                for line in range(0, min(width, AHEAD), 64):
                    prefetch(data + later * stride + line)
            old = load64(slots + 8 * row)
        else:
            old = fingerprint(at, column, width, data + later * stride)
        new = copy_and_fingerprint(at, out_of, column, width, out_of + AHEAD, streaming)
        if slots:
            store64(slots + 8 * row, new)
        digest += (new - old) * row_key(job[ROW] + row)
    return digest


@kernel("void(int64[:, ::1], int64[::1])")
def lay(jobs: Any, numbers: Any) -> None:
    """Carry out these jobs in turn, and note in each what it adds to its shard's digest."""
    for number in numbers:
        job = jobs[number]
        if job[SPARSE]:
            digest = _lay_rows(job)
        # In a narrow row the loops cost more than the bytes, and a constant width removes them.
        elif job[WIDTH] == 4:
            digest = _lay_block(job, 4)
        elif job[WIDTH] == 64:
            digest = _lay_block(job, 64)
        else:
            digest = _lay_block(job, job[WIDTH])
        job[DIGEST] = np.int64(digest)
    fence()
