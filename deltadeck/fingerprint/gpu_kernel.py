"""The row hash as a Triton kernel."""

import triton
import triton.language as tl

from deltadeck.fingerprint import hash as h

_A_SEED, _A_STEP = tl.constexpr(h.A_SEED), tl.constexpr(h.A_STEP)
_B_SEED, _B_STEP = tl.constexpr(h.B_SEED), tl.constexpr(h.B_STEP)
_MIX_STEP = tl.constexpr(h.MIX_STEP)
_MIX_FIRST, _MIX_SECOND = tl.constexpr(h.MIX_FIRST), tl.constexpr(h.MIX_SECOND)


@triton.jit
def _word(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.uint64)


@triton.jit(do_not_specialize=["count", "first_row", "column", "block_rows"])
def scan(
    data: tl.tensor,
    ids: tl.tensor,
    fingerprints: tl.tensor,
    dirty: tl.tensor,
    totals: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    first_row: tl.tensor,
    column: tl.tensor,
    block_rows: tl.tensor,
    WIDTH: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    BY_IDS: tl.constexpr,
    MARK: tl.constexpr,
) -> None:
    """Refresh the prints of `count` rows: the first, or those in `ids`.

    `data` holds integers of UNIT bytes, and `stride` counts those. To `totals` it adds the change
    of the digest, the rows changed and, with MARK, each block's newly dirty rows.
    """
    position = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = position < count
    row = position
    if BY_IDS:
        row = tl.load(ids + position, mask=live, other=0)

    sums = tl.zeros((ROWS, PAIRS), tl.uint64)
    for start in range(0, WIDTH, 16 * PAIRS):
        byte = start + 8 * tl.arange(0, 2 * PAIRS)
        words = tl.zeros((ROWS, 2 * PAIRS), tl.uint64)
        for part in tl.static_range(8 // UNIT):
            inside = live[:, None] & (byte + part * UNIT < WIDTH)[None, :]
            unit = start // UNIT + part + (8 // UNIT) * tl.arange(0, 2 * PAIRS)
            value = tl.load(data + row[:, None] * stride + unit[None, :], mask=inside, other=0)
            value = value.to(tl.int64).to(tl.uint64, bitcast=True)
            if UNIT < 8:
                value = (value & _word((1 << 8 * UNIT) - 1)) << _word(8 * UNIT * part)
            words |= value
        a, b = tl.split(tl.reshape(words, (ROWS, PAIRS, 2)))
        pair = start + 16 * tl.arange(0, PAIRS)
        x = (column + pair).to(tl.uint64)
        a ^= (_word(_A_SEED) + x * _word(_A_STEP))[None, :]
        b ^= (_word(_B_SEED) + x * _word(_B_STEP))[None, :]
        sums += tl.where((pair < WIDTH)[None, :], (a * b) ^ tl.umulhi(a, b), _word(0))
    new = tl.sum(sums, 1)

    old = tl.load(fingerprints + row, mask=live, other=0).to(tl.uint64, bitcast=True)
    changed = live & (new != old)
    changes = tl.sum(changed.to(tl.int64), 0)
    if changes > 0:
        tl.debug_barrier()
        tl.store(fingerprints + row, new.to(tl.int64, bitcast=True), mask=changed)
        z = (first_row + row + 1).to(tl.uint64) * _word(_MIX_STEP)
        z = (z ^ (z >> _word(30))) * _word(_MIX_FIRST)
        z = (z ^ (z >> _word(27))) * _word(_MIX_SECOND)
        key = (z ^ (z >> _word(31))) | _word(1)
        digest = tl.sum(tl.where(changed, (new - old) * key, _word(0)), 0)
        tl.atomic_add(totals, digest.to(tl.int64, bitcast=True))
        tl.atomic_add(totals + 1, changes)
        if MARK:
            block = row // block_rows
            fresh = changed & (tl.load(dirty + row, mask=changed, other=1) == 0)
            first = tl.min(tl.where(live, block, 1 << 40), 0)
            tl.atomic_add(totals + 2 + first, tl.sum((fresh & (block == first)).to(tl.int64), 0))
            tl.atomic_add(totals + 2 + block, fresh.to(tl.int64), mask=fresh & (block != first))
            tl.debug_barrier()  # Several threads may hold one row: all load before any stores.
            tl.store(dirty + row, 1, mask=fresh)
