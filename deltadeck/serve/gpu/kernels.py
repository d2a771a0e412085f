"""The GPU cache's Triton kernels. One launch covers every table of a call.

A call is a matrix of int64 with a line for each table, whose fields are named below. The second
axis of the grid picks the line. Widths and offsets count integers of the type of `out`.

A lookup is `probe` and then `fill` if the host fetches its misses, and else `read` and `admit`.
"""

import triton
import triton.language as tl

from deltadeck.serve.cache import sets

# The table's cache, with the addresses of its arrays.
ROWS, WIDTH, SETS, DATA, TAGS, SCORES, CLAIMS, WEIGHT = map(tl.constexpr, range(8))
# Its ids in this call, where their rows go, and how many `probe` has missed.
START, COUNT, OUT, MISSED = map(tl.constexpr, range(8, 12))
HOST = MISSED
"""For `read`, in that field's place: the address of the whole table in pinned host memory."""
# For `fill`: how many of the fetched rows to cache, and where their ids, places and bytes begin.
ADMIT, FETCHED_IDS, FETCHED_PLACES, FETCHED_ROWS = map(tl.constexpr, range(12, 16))
FIELDS = tl.constexpr(16)
OUTSIDE_SHIFT = tl.constexpr(32)
"""A program of `read` reports its misses, and from this bit on its ids that are out of range."""
TURNS = 1 << 23
"""Turns count up to this, which leaves a claim eight bits for its row."""

_WAYS, _WHOLE = tl.constexpr(sets.WAYS), tl.constexpr(sets.WHOLE)
_MOST_HITS, _MULTIPLIER = tl.constexpr(sets.MOST_HITS), tl.constexpr(sets.MULTIPLIER)
_TRIES = tl.constexpr(4)
"""How many slots a row tries for, when other rows of the same call claim them first."""


@triton.jit
def _ints(line: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(line + field).to(tl.pointer_type(tl.int32))


@triton.jit
def _first_slot(row: tl.tensor, count: tl.tensor) -> tl.tensor:
    hashed = (row * tl.full((), _MULTIPLIER, tl.int64)).to(tl.uint32).to(tl.int64)
    return (hashed * count >> 32) * _WAYS


@triton.jit
def _copy(
    targets: tl.tensor,
    sources: tl.tensor,
    chosen: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    start = width * 0
    while start < width:
        column = (start + tl.arange(0, COLUMNS))[None, :]
        mask = chosen[:, None] & (column < width)
        tl.store(targets[:, None] + column, tl.load(sources[:, None] + column, mask), mask)
        start += COLUMNS


@triton.jit
def _find(line: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Which rows the table has, which of those the cache holds, and in which slots."""
    inside = live & (row >= 0) & (row < tl.load(line + ROWS))
    set_count = tl.where(inside, tl.load(line + SETS), 0)
    ways, base = tl.arange(0, _WAYS)[None, :], _first_slot(row, set_count)
    tagged = set_count > 0
    tags = tl.load(_ints(line, TAGS) + base[:, None] + ways, tagged[:, None], 0)
    way = tl.max(tl.where(tags == (row + 1)[:, None], ways, -1), 1)
    tagged = tagged & (way >= 0)
    return inside, tagged | (set_count == _WHOLE), tl.where(tagged, base + way, row)


@triton.jit
def _score(line: tl.tensor, hit: tl.tensor, slot: tl.tensor) -> None:
    """Not atomic: of equal ids in flight together only one may count, which costs no accuracy."""
    weight, scores = tl.load(line + WEIGHT).to(tl.int32), _ints(line, SCORES) + slot
    tagged = hit & (tl.load(line + SETS) > 0)
    score = tl.load(scores, tagged, 0)
    tl.store(scores, score + weight, tagged & (score < weight * _MOST_HITS))


@triton.jit
def _insert(
    line: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    sources: tl.tensor,
    turn: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Cache some rows. A slot goes to the first row that claims it in this `turn`.

    Nothing reads the cache's rows meanwhile, so no row is ever torn. A row that finds its own claim
    on a slot is a repeated id, and gives up. One that ends up held twice is harmless.
    """
    ways, base = tl.arange(0, _WAYS)[None, :], _first_slot(row, tl.load(line + SETS))
    scores, width = _ints(line, SCORES), tl.load(line + WIDTH)
    ranks = tl.load(scores + base[:, None] + ways, wanted[:, None], 0).to(tl.int64)
    ranks = ranks * _WAYS + ways
    slot, claim = row * 0 - 1, (turn << 8) + (row % 251).to(tl.int32)
    for _ in tl.static_range(_TRIES):
        way = tl.min(ranks, 1) % _WAYS
        before = tl.atomic_xchg(_ints(line, CLAIMS) + base + way, claim, wanted, sem="relaxed")
        slot = tl.where(wanted & (before >> 8 != turn), base + way, slot)
        wanted &= (slot < 0) & (before != claim)
        ranks = tl.where(ways == way[:, None], 1 << 40, ranks)
    won = slot >= 0
    tl.store(_ints(line, TAGS) + slot, (row + 1).to(tl.int32), won)
    tl.store(scores + slot, tl.load(line + WEIGHT).to(tl.int32), won)
    _copy(tl.load(line + DATA).to(sources.dtype) + slot * width, sources, won, width, COLUMNS)


@triton.jit(do_not_specialize_on_alignment=["ids"])
def probe(
    call: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    missed_ids: tl.tensor,
    missed_places: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy the cached rows out. List the other ids, those out of range too, from `START` on."""
    line = call + tl.program_id(1) * FIELDS
    start, count = tl.load(line + START), tl.load(line + COUNT)
    first = tl.program_id(0).to(tl.int64) * KEYS
    if first < count:
        place, width = first + tl.arange(0, KEYS), tl.load(line + WIDTH)
        live = place < count
        row = tl.load(ids + start + place, live, 0)
        _, hit, slot = _find(line, row, live)
        _score(line, hit, slot)
        sources = tl.load(line + DATA).to(out.dtype) + slot * width
        _copy(out + tl.load(line + OUT) + place * width, sources, hit, width, COLUMNS)

        missed = (live & ~hit).to(tl.int64)
        total = tl.sum(missed, 0)
        if total > 0:
            entry = start + tl.atomic_add(line + MISSED, total, sem="relaxed")
            entry += tl.cumsum(missed, 0) - 1
            tl.store(missed_ids + entry, row, missed > 0)
            tl.store(missed_places + entry, place, missed > 0)


@triton.jit(do_not_specialize=["turn"])
def fill(
    call: tl.tensor,
    index: tl.tensor,
    fetched: tl.tensor,
    out: tl.tensor,
    missed_places: tl.tensor,
    turn: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy fetched rows to the places that missed them, and into the cache."""
    line = call + tl.program_id(1) * FIELDS
    missed, width = tl.load(line + MISSED), tl.load(line + WIDTH)
    first = tl.program_id(0).to(tl.int64) * KEYS
    number = first + tl.arange(0, KEYS)
    rows = fetched + tl.load(line + FETCHED_ROWS)
    if first < missed:
        live = number < missed
        place = tl.load(missed_places + tl.load(line + START) + number, live, 0)
        source = tl.load(index + tl.load(line + FETCHED_PLACES) + number, live, 0)
        targets = out + tl.load(line + OUT) + place * width
        _copy(targets, rows + source * width, live, width, COLUMNS)

    admitted = tl.load(line + ADMIT)
    if first < admitted:
        row = tl.load(index + tl.load(line + FETCHED_IDS) + number, number < admitted, -1)
        wanted = (row >= 0) & (row < tl.load(line + ROWS))
        _insert(line, row, wanted, rows + number * width, turn, COLUMNS)


@triton.jit
def _own_ids(line: tl.tensor, ids: tl.tensor, most: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """This program's places, which of them exist, and their ids. No line has more than `most`."""
    place = tl.program_id(0).to(tl.int64) * KEYS + tl.arange(0, KEYS)
    live = (place < tl.load(line + COUNT)) & (place < most)
    return place, live, tl.load(ids + tl.load(line + START) + place, live, 0)


@triton.jit(do_not_specialize=["most"], do_not_specialize_on_alignment=["ids"])
def read(
    call: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    reports: tl.tensor,
    most: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Copy each row out, from the cache or else from the host. It leaves `call` as it is."""
    line = call + tl.program_id(1) * FIELDS
    place, live, row = _own_ids(line, ids, most, KEYS)
    inside, hit, slot = _find(line, row, live)
    width = tl.load(line + WIDTH)
    tier = tl.where(hit, tl.load(line + DATA), tl.load(line + HOST)).to(out.dtype)
    _copy(out + tl.load(line + OUT) + place * width, tier + slot * width, inside, width, COLUMNS)
    _score(line, hit, slot)
    report = (inside & ~hit).to(tl.int64) + ((live & ~inside).to(tl.int64) << OUTSIDE_SHIFT)
    tl.store(reports + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(report, 0))


@triton.jit(do_not_specialize=["most", "turn"], do_not_specialize_on_alignment=["ids"])
def admit(
    call: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    most: tl.tensor,
    turn: tl.tensor,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Cache the rows that `read` took from the host, by copying them from its reply."""
    line = call + tl.program_id(1) * FIELDS
    place, live, row = _own_ids(line, ids, most, KEYS)
    inside, hit, _ = _find(line, row, live)
    wanted = inside & ~hit & (tl.load(line + SETS) > 0)
    if tl.max(wanted.to(tl.int32), 0) > 0:
        sources = out + tl.load(line + OUT) + place * tl.load(line + WIDTH)
        _insert(line, row, wanted, sources, turn, COLUMNS)
