"""The row hash in Triton, for a tile of a shard's units."""

import triton
import triton.language as tl

from deltadeck.fingerprint import hash as h
from deltadeck.fingerprint.gpu.descriptors import (
    COLUMN,
    DATA,
    DEPTH_OF,
    GROUP,
    GROUPED_OF,
    LANES_OF,
    LOAD_BYTES_OF,
    LOADS_OF,
    ROW,
    STRIDE,
    WIDTH,
)

_UNSIGNED = tl.constexpr((tl.uint8, tl.uint16, tl.uint32))
_A_SEED, _A_STEP = tl.constexpr(h.A_SEED), tl.constexpr(h.A_STEP)
_B_SEED, _B_STEP = tl.constexpr(h.B_SEED), tl.constexpr(h.B_STEP)
_MIX_STEP = tl.constexpr(h.MIX_STEP)
_MIX_FIRST, _MIX_SECOND = tl.constexpr(h.MIX_FIRST), tl.constexpr(h.MIX_SECOND)


@triton.jit
def _word(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.uint64)


@triton.jit
def row_key(row: tl.tensor) -> tl.tensor:
    """What a row's fingerprint is multiplied by in the digest."""
    z = (row + 1).to(tl.uint64) * _word(_MIX_STEP)
    z = (z ^ (z >> 30)) * _word(_MIX_FIRST)
    z = (z ^ (z >> 27)) * _word(_MIX_SECOND)
    return (z ^ (z >> 31)) | 1


@triton.jit
def _read_pairs(
    source: tl.tensor,
    target: tl.tensor,
    left: tl.tensor,
    LOAD_BYTES: tl.constexpr,
    LOADS: tl.constexpr,
    COPY: tl.constexpr,
) -> tl.tensor:
    """The two words at each address in `source`, of which `left` bytes exist. COPY stores them."""
    if LOAD_BYTES == 16:
        # The mask is the same for both words, or they could not be one vector load.
        pointers = source.to(tl.pointer_type(tl.uint64))[:, :, None] + tl.arange(0, 2)
        a, b = tl.split(tl.load(tl.multiple_of(pointers, [16, 16, 16]), (left > 0)[:, :, None], 0))
        if COPY:  # In a stored chunk, rows are aligned to 8 bytes only.
            tl.store(target.to(tl.pointer_type(tl.uint64)), a, left > 0)
            tl.store(target.to(tl.pointer_type(tl.uint64)) + 1, b, left > 0)
    else:
        kind: tl.constexpr = _UNSIGNED[LOAD_BYTES // 2]
        sources, targets = source.to(tl.pointer_type(kind)), target.to(tl.pointer_type(kind))
        a, b = tl.zeros(source.shape, tl.uint64), tl.zeros(source.shape, tl.uint64)
        for load in tl.static_range(LOADS):
            inside = left > load * LOAD_BYTES
            part = tl.load(sources + load, inside, 0)
            if COPY:
                tl.store(targets + load, part, inside)
            if load * LOAD_BYTES < 8:
                a |= part.to(tl.uint64) << 8 * load * LOAD_BYTES
            else:
                b |= part.to(tl.uint64) << 8 * load * LOAD_BYTES - 64
    return a, b


@triton.jit
def hash_units(
    shard: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    target: tl.tensor,
    NUMBER: tl.constexpr,
    COPY: tl.constexpr,
) -> tl.tensor:
    """The fingerprints of the units that begin at `row`, each of which has `rows` rows.

    NUMBER is that of the layout. With COPY, the very bytes that were hashed are stored at the
    addresses in `target`.
    """
    lanes: tl.constexpr = LANES_OF[NUMBER]
    width, stride = tl.load(shard + WIDTH).to(tl.int32), tl.load(shard + STRIDE)
    source, lane = (tl.load(shard + DATA) + row * stride)[:, None], tl.arange(0, lanes)[None, :]
    x, present = tl.load(shard + COLUMN).to(tl.uint64), rows.to(tl.int32)[:, None]
    if GROUPED_OF[NUMBER]:
        end, first_row = tl.load(shard + GROUP).to(tl.int32), (tl.load(shard + ROW) + row)[:, None]
    else:
        end, present = (width + 15) // 16, tl.where(present > 0, width, 0)
        x += (16 * lane).to(tl.uint64)
    a_key, b_key = _word(_A_SEED) + x * _word(_A_STEP), _word(_B_SEED) + x * _word(_B_STEP)
    sums, first = tl.zeros((row.shape[0], lanes), tl.uint64), tl.full((), 0, tl.int32)
    while first < end:
        for turn in tl.static_range(DEPTH_OF[NUMBER]):
            at = first + turn * lanes + lane
            if GROUPED_OF[NUMBER]:
                read, written, left = at * stride, at * width, tl.where(at < present, width, 0)
            else:
                read, written, left = 16 * at, 16 * at, present - 16 * at
            copy = target[:, None] + written
            a, b = _read_pairs(
                source + read, copy, left, LOAD_BYTES_OF[NUMBER], LOADS_OF[NUMBER], COPY
            )
            a, b = a ^ a_key, b ^ b_key
            folded = (a * b) ^ tl.umulhi(a, b)
            if GROUPED_OF[NUMBER]:
                folded *= row_key(first_row + at)
            else:
                a_key += _word(_A_STEP) * (16 * lanes)
                b_key += _word(_B_STEP) * (16 * lanes)
            sums += tl.where(left > 0, folded, _word(0))
        first += lanes * DEPTH_OF[NUMBER]
    return tl.sum(sums, 1)
