"""The GPU engine's kernels. One launch of each covers every shard or chunk.

All take a `table` of int64: the number of each job's first program, the jobs' descriptors from
`descriptors` on, and from `totals` on the sums that the programs add to.
"""

import triton
import triton.language as tl

from deltadeck.fingerprint.gpu.descriptors import (
    BLOCK_ROWS,
    COUNT,
    DIRTY,
    FIELDS,
    FINGERPRINTS,
    GROUP,
    GROUPED_OF,
    IDS_OUT,
    LANES_OF,
    LAYOUT,
    LAYOUT_COUNT,
    ONLY,
    RECOUNT,
    ROW,
    ROWS,
    ROWS_OUT,
    SAMPLE_FIRST,
    SAMPLE_STRIDE,
    SPAN,
    START,
    STOP,
    TOTALS,
    WIDTH,
)
from deltadeck.fingerprint.gpu.hashing import hash_units, row_key

THREADS = 128
"""Of one program: Triton's default of four warps."""
FLAG_SPAN = tl.constexpr(16 << 10)
"""How many flags one program of `compact` reads, and how many words one of `fill` writes."""
SEARCH_WAYS = tl.constexpr(256)
# A shard's totals after a scan. The newly dirty rows of each block follow.
DIGEST, CHANGED, STRAYS, BLOCKS = map(tl.constexpr, range(4))
# A descriptor of `fill`.
ADDRESS, WORDS, VALUE = map(tl.constexpr, range(3))

_FLAG_TILE = tl.constexpr(1024)

# Left alone, Triton would compile again whenever one of these is 1 or a multiple of 16.
_kernel = triton.jit(do_not_specialize=["jobs", "leap", "descriptors", "totals"])


@triton.jit
def _find_job(table: tl.tensor, jobs: tl.tensor, leap: tl.tensor) -> tl.tensor:
    """This program's job, and its number within that. `leap` is the search's first stride."""
    program, job, step = tl.program_id(0), tl.full((), 0, tl.int64), leap.to(tl.int64)
    while step > 0:
        tried = job + step * tl.arange(0, SEARCH_WAYS)
        begun = tl.load(table + tried, tried < jobs, 1 << 40) <= program
        job = tl.max(tl.where(begun, tried, 0), 0)
        step //= SEARCH_WAYS
    return job, program - tl.load(table + job)


@triton.jit
def _array(descriptor: tl.tensor, field: tl.constexpr, kind: tl.constexpr) -> tl.tensor:
    return tl.load(descriptor + field).to(tl.pointer_type(kind))


@triton.jit
def _add(total: tl.tensor, terms: tl.tensor) -> None:
    amount = tl.sum(terms, 0).to(tl.int64)
    tl.atomic_add(total, amount, amount != 0, sem="relaxed")


@triton.jit
def _scan_span(
    shard: tl.tensor,
    number: tl.tensor,
    totals: tl.tensor,
    NUMBER: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    group, span, rows = tl.load(shard + GROUP), tl.load(shard + SPAN), tl.load(shard + ROWS)
    block_units = tl.load(shard + BLOCK_ROWS) // group
    spans = (block_units + span - 1) // span
    block = number // spans  # No span crosses into another block, so it adds to one count.
    first = block * block_units + number % spans * span
    stop = tl.minimum(first + span, (block + 1) * block_units)
    stop = tl.minimum(stop, (rows + group - 1) // group)
    fingerprints, dirty = _array(shard, FINGERPRINTS, tl.uint64), _array(shard, DIRTY, tl.int8)
    only, recount = tl.load(shard + ONLY), tl.load(shard + RECOUNT) != 0

    digest = tl.zeros((UNITS,), tl.uint64)
    changes, strays = tl.zeros((UNITS,), tl.int32), tl.zeros((UNITS,), tl.int32)
    fresh = tl.zeros((UNITS,), tl.int32)
    while first < stop:
        unit = first + tl.arange(0, UNITS)
        chosen = unit < stop
        marked, any_chosen = chosen, first < stop
        if only != 0:
            marked = tl.load(only.to(tl.pointer_type(tl.int8)) + unit, chosen, 0) != 0
            place = unit - tl.load(shard + SAMPLE_FIRST)
            sampled = (place >= 0) & (place % tl.load(shard + SAMPLE_STRIDE) == 0)
            chosen &= marked | sampled | recount
            any_chosen = tl.max(chosen.to(tl.int32), 0) > 0
        if any_chosen:
            old = tl.load(fingerprints + unit, chosen, 0)
            was_dirty = tl.load(dirty + unit, chosen, 0) != 0
            row = unit * group
            held = tl.where(chosen, tl.minimum(rows - row, group), 0)
            new = hash_units(shard, row, held, row, NUMBER, False)
            changed = new != old
            tl.debug_barrier()  # Several threads may hold one unit: all load before any stores.
            tl.store(fingerprints + unit, new, changed)
            tl.store(dirty + unit, 1, changed)
            change = tl.where(recount, new, new - old)
            if not GROUPED_OF[NUMBER]:
                change *= row_key(tl.load(shard + ROW) + row)
            digest += change
            size = held.to(tl.int32)
            changes += tl.where(changed, size, 0)
            strays += (changed & ~marked & ~was_dirty).to(tl.int32)
            fresh += tl.where(tl.where(was_dirty, recount, changed), size, 0)
        first += UNITS
    _add(totals + DIGEST, digest)
    _add(totals + CHANGED, changes)
    _add(totals + STRAYS, strays)
    _add(totals + BLOCKS + block, fresh)


@_kernel
def scan(
    table: tl.tensor,
    jobs: tl.tensor,
    leap: tl.tensor,
    descriptors: tl.tensor,
    totals: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """Refresh the fingerprints of each shard, flag the units that differ, and count their rows."""
    job, number = _find_job(table, jobs, leap)
    shard = table + descriptors + job * FIELDS
    layout, own = tl.load(shard + LAYOUT), table + totals + tl.load(shard + TOTALS)
    for n in tl.static_range(LAYOUT_COUNT):
        if layout == n:
            _scan_span(shard, number, own, n, THREADS // LANES_OF[n])


@_kernel
def compact(
    table: tl.tensor,
    jobs: tl.tensor,
    leap: tl.tensor,
    descriptors: tl.tensor,
    totals: tl.tensor,
    LIST: tl.constexpr,
) -> None:
    """Count the flags in each span of each sparse chunk. Then, with LIST, write the rows' ids."""
    job, number = _find_job(table, jobs, leap)
    chunk, count = table + descriptors + job * FIELDS, table + totals + tl.program_id(0)
    group, start = tl.load(chunk + GROUP), tl.load(chunk + START)
    flags = _array(chunk, DIRTY, tl.int8) + start // group
    first = number * FLAG_SPAN
    stop = tl.minimum(first + FLAG_SPAN, (tl.load(chunk + STOP) - start + group - 1) // group)
    tile, found = tl.arange(0, _FLAG_TILE), tl.full((), 0, tl.int64)
    if LIST:
        while number > 0:  # Add up the counts of the chunk's earlier spans.
            found += tl.sum(tl.load(count - number + tile, tile < number, 0), 0)
            number -= _FLAG_TILE
    ids, rows = _array(chunk, IDS_OUT, tl.int32), tl.load(chunk + COUNT)
    while first < stop:
        unit = first + tile
        flagged = (tl.load(flags + unit, unit < stop, 0) != 0).to(tl.int32)
        if LIST:
            place, member = (found + tl.cumsum(flagged, 0) - 1) * group, tl.full((), 0, tl.int64)
            while member < group:
                wanted = (flagged != 0) & (place + member < rows)
                tl.store(ids + place + member, (unit * group + member).to(tl.int32), wanted)
                member += 1
        found += tl.sum(flagged, 0)
        first += _FLAG_TILE
    if not LIST:
        tl.store(count, found)


@triton.jit
def _gather_span(
    chunk: tl.tensor,
    number: tl.tensor,
    total: tl.tensor,
    NUMBER: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    group, span, count = tl.load(chunk + GROUP), tl.load(chunk + SPAN), tl.load(chunk + COUNT)
    first, ids = number * span, tl.load(chunk + IDS_OUT)
    stop = tl.minimum(first + span, (count + group - 1) // group)
    fingerprints, dirty = _array(chunk, FINGERPRINTS, tl.uint64), _array(chunk, DIRTY, tl.int8)
    digest = tl.zeros((UNITS,), tl.uint64)
    while first < stop:
        listed = first + tl.arange(0, UNITS)
        place, live = listed * group, listed < stop
        row = place
        if ids != 0:
            row = tl.load(ids.to(tl.pointer_type(tl.int32)) + place, live, 0).to(tl.int64)
        row += tl.load(chunk + START)
        unit = row // group if GROUPED_OF[NUMBER] else row
        old = tl.load(fingerprints + unit, live, 0)
        held = tl.where(live, tl.minimum(count - place, group), 0)
        target = tl.load(chunk + ROWS_OUT) + place * tl.load(chunk + WIDTH)
        new = hash_units(chunk, row, held, target, NUMBER, True)
        tl.debug_barrier()
        tl.store(fingerprints + unit, new, new != old)
        tl.store(dirty + unit, 0, live)
        change = new - old
        if not GROUPED_OF[NUMBER]:
            change *= row_key(tl.load(chunk + ROW) + row)
        digest += change
        first += UNITS
    _add(total, digest)


@_kernel
def gather(
    table: tl.tensor,
    jobs: tl.tensor,
    leap: tl.tensor,
    descriptors: tl.tensor,
    totals: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """Copy each chunk's rows out, clear their flags, and fingerprint the bytes that were copied."""
    job, number = _find_job(table, jobs, leap)
    chunk = table + descriptors + job * FIELDS
    layout, own = tl.load(chunk + LAYOUT), table + totals + job
    for n in tl.static_range(LAYOUT_COUNT):
        if layout == n:
            _gather_span(chunk, number, own, n, THREADS // LANES_OF[n])


@_kernel
def fill(
    table: tl.tensor, jobs: tl.tensor, leap: tl.tensor, descriptors: tl.tensor, totals: tl.tensor
) -> None:
    """Set every word of each array to that array's value."""
    job, number = _find_job(table, jobs, leap)
    array = table + descriptors + job * 3
    words, value = _array(array, ADDRESS, tl.int64), tl.load(array + VALUE)
    first = number * FLAG_SPAN
    stop = tl.minimum(first + FLAG_SPAN, tl.load(array + WORDS))
    while first < stop:
        place = first + tl.arange(0, _FLAG_TILE)
        tl.store(words + place, value, place < stop)
        first += _FLAG_TILE
