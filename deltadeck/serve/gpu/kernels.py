"""The GPU cache's Triton kernels. One launch covers every table of a call.

A call is a matrix of int64 with a line for each table, whose fields are named below. The second
axis of the grid picks the line. Widths and offsets count integers of the type of `out`.
"""

import triton
import triton.language as tl

from deltadeck.serve.cache import sets

# The table's cache, with the addresses of its arrays.
ROWS, WIDTH, SETS, DATA, TAGS, SCORES, CLAIMS, WEIGHT = map(tl.constexpr, range(8))
# Its ids in this call, where their rows go, and how many `probe` has missed.
START, COUNT, OUT, MISSED = map(tl.constexpr, range(8, 12))
# For `fill`: how many of the fetched rows to cache, and where their ids, places and bytes begin.
ADMIT, FETCHED_IDS, FETCHED_PLACES, FETCHED_ROWS = map(tl.constexpr, range(12, 16))
FIELDS = tl.constexpr(16)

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
        place = first + tl.arange(0, KEYS)
        live = place < count
        row = tl.load(ids + start + place, live, 0)
        inside = live & (row >= 0) & (row < tl.load(line + ROWS))
        set_count, width = tl.where(inside, tl.load(line + SETS), 0), tl.load(line + WIDTH)

        ways, base = tl.arange(0, _WAYS)[None, :], _first_slot(row, set_count)
        tagged = set_count > 0
        tags = tl.load(_ints(line, TAGS) + base[:, None] + ways, tagged[:, None], 0)
        way = tl.max(tl.where(tags == (row + 1)[:, None], ways, -1), 1)
        tagged = tagged & (way >= 0)
        hit = tagged | (set_count == _WHOLE)
        slot = tl.where(tagged, base + way, row)

        # Not atomic: of equal ids in flight together only one may count, which costs no accuracy.
        weight, scores = tl.load(line + WEIGHT).to(tl.int32), _ints(line, SCORES) + slot
        score = tl.load(scores, tagged, 0)
        tl.store(scores, score + weight, tagged & (score < weight * _MOST_HITS))

        data = tl.load(line + DATA).to(out.dtype)
        targets = out + tl.load(line + OUT) + place * width
        _copy(targets, data + slot * width, hit, width, COLUMNS)

        missed = (live & ~hit).to(tl.int64)
        total = tl.sum(missed, 0)
        if total > 0:
            entry = start + tl.atomic_add(line + MISSED, total) + tl.cumsum(missed, 0) - 1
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
    """Copy fetched rows to the places that missed them, and into the cache.

    Fetched ids are distinct. One that another call has cached since is then held twice, which is
    harmless. A slot goes to the first row that claims it in this `turn`, and nothing reads the
    cache's rows meanwhile, so no row is ever torn.
    """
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

    admit = tl.load(line + ADMIT)
    if first < admit:
        row = tl.load(index + tl.load(line + FETCHED_IDS) + number, number < admit, -1)
        wanted = (row >= 0) & (row < tl.load(line + ROWS))
        ways, base = tl.arange(0, _WAYS)[None, :], _first_slot(row, tl.load(line + SETS))
        scores = _ints(line, SCORES)
        ranks = tl.load(scores + base[:, None] + ways, wanted[:, None], 0).to(tl.int64)
        ranks = ranks * _WAYS + ways
        slot = tl.full((KEYS,), -1, tl.int64)
        for _ in tl.static_range(_TRIES):
            way = tl.min(ranks, 1) % _WAYS
            trying = wanted & (slot < 0)
            claim = tl.full((KEYS,), 0, tl.int32) + turn
            before = tl.atomic_xchg(_ints(line, CLAIMS) + base + way, claim, trying)
            slot = tl.where(trying & (before != turn), base + way, slot)
            ranks = tl.where(ways == way[:, None], 1 << 40, ranks)
        won = slot >= 0
        tl.store(_ints(line, TAGS) + slot, (row + 1).to(tl.int32), won)
        tl.store(scores + slot, tl.load(line + WEIGHT).to(tl.int32), won)
        data = tl.load(line + DATA).to(out.dtype)
        _copy(data + slot * width, rows + number * width, won, width, COLUMNS)
