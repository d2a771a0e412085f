"""The Numba kernels. Threads run them side by side, each taking the next piece of work.

Work is described in arrays of 64-bit words, whose fields are named below, by their byte offsets. A
*unit* is what has one fingerprint and one flag: a row, or a group of a flat tensor's rows. Each
block's flags start a new word, so no two threads ever write to the same one.
"""

from numba import int64, uint64

from deltadeck.fingerprint import flags
from deltadeck.fingerprint.intrinsics import (
    copy,
    fence,
    fetch_add,
    load8,
    load32,
    load64,
    prefetch,
    scratch,
    store32,
    store64,
)
from deltadeck.fingerprint.jit import inline, kernel, parallel_kernel
from deltadeck.fingerprint.rows import (
    AHEAD,
    Word,
    copy_and_fingerprint,
    fingerprint,
    replace_fingerprint,
    row_key,
    share_of_digest,
)

# A call: the next job, how many there are, and the arrays of shards and of jobs.
CURSOR, COUNT, SHARDS, JOBS = range(0, 32, 8)
# A shard: what is fixed for its tracker, what is given for this call, and what the kernels add up.
ROW, ROWS, COLUMN, WIDTH, BLOCK_ROWS, GROUP, FINGERPRINTS, SPANS, DIRTY, COUNTS = range(0, 80, 8)
DATA, STRIDE, ONLY, SAMPLE_FIRST, SAMPLE_STRIDE, DEFERRED = range(80, 128, 8)
DIGEST, CHANGED, STRAYS, SHARD_BYTES = range(128, 160, 8)
# A scan's job: a shard's number and a block's. A gather's: a shard's number, some of its rows, and
# where they and their ids go (0 for a whole block).
SHARD, BLOCK, SCAN_BYTES = 0, 8, 16
START, STOP, ROWS_OUT, IDS_OUT, GATHER_BYTES = range(8, 48, 8)

SPAN_BYTES = 512
"""A group's share of the digest takes a hash for each element. So a flat tensor also has one quick
hash for each span of this size, and while that stays the same the span's groups are not read."""
_WINDOW = 1 << 13
"""The rows that a scan selects are listed this many at a time."""
_WINDOW_BYTES = 4 * _WINDOW
_LEAD_ROWS = 24
"""At most this many scattered rows are prefetched ahead of their use."""
_PROBES = 32
"""If this many rows spread over a block have all changed, the block is taken whole."""


@inline
def _field(record: int, offset: int) -> Word:
    return int64(load64(record + offset))


@inline
def _next_job(call: int, size: int) -> Word:
    """The address of a job that no other thread has, or 0 when none is left."""
    number = fetch_add(call + CURSOR, uint64(1))
    return _field(call, JOBS) + number * size if number < _field(call, COUNT) else 0


@inline
def _shard_of(call: int, job: int) -> Word:
    return _field(call, SHARDS) + _field(job, SHARD) * SHARD_BYTES


@inline
def _rows_in(shard: int, block: int) -> Word:
    return min(_field(shard, BLOCK_ROWS), _field(shard, ROWS) - block * _field(shard, BLOCK_ROWS))


@inline
def _units_in(shard: int, block: int) -> Word:
    return -(-_rows_in(shard, block) // _field(shard, GROUP))


@inline
def _flags_of(shard: int, block: int) -> Word:
    units = _field(shard, BLOCK_ROWS) // _field(shard, GROUP)
    return _field(shard, DIRTY) + block * flags.size_of(units)


@inline
def _mark_block(shard: int, block: int, first_unit: int, dirty: bool) -> None:
    """Set or clear a block's flags from one unit on, and count its dirty rows anew."""
    bits, units, group = _flags_of(shard, block), _units_in(shard, block), _field(shard, GROUP)
    count = flags.set_from(bits, first_unit, units, dirty) * group
    if flags.is_set(bits, units - 1):  # The last group may be short.
        count -= units * group - _rows_in(shard, block)
    store64(_field(shard, COUNTS) + 8 * block, uint64(count))


@inline
def _report(shard: int, block: int, digest: Word, changed: int, newly_dirty: int) -> None:
    if changed:
        fetch_add(_field(shard, COUNTS) + 8 * block, uint64(newly_dirty))
        fetch_add(shard + DIGEST, digest)
        fetch_add(shard + CHANGED, uint64(changed))


@inline
def _scan_rows(shard: int, block: int, count: int, ids: int, width: int) -> None:
    """Scan `count` rows of a block: all in turn, or those that `ids` lists."""
    start, stride = block * _field(shard, BLOCK_ROWS), _field(shard, STRIDE)
    data, first_row = _field(shard, DATA) + start * stride, _field(shard, ROW) + start
    column, slots = _field(shard, COLUMN), _field(shard, FINGERPRINTS) + 8 * start
    bits, only = _flags_of(shard, block), _field(shard, ONLY)
    lead = min(AHEAD // width + 1, _LEAD_ROWS)
    digest, changed, newly_dirty, strays = uint64(0), 0, 0, 0
    for i in range(count):
        row, ahead = i, data + i * stride + AHEAD
        if ids:
            row = int64(load32(ids + 4 * i))
            later = int64(load32(ids + 4 * min(i + lead, count - 1)))
            ahead = data + later * stride
            prefetch(slots + 8 * later)
        new = fingerprint(data + row * stride, column, width, ahead)
        if new != load64(slots + 8 * row):
            digest += replace_fingerprint(slots + 8 * row, new, first_row + row)
            was_clean = flags.set_one(bits, row)
            changed, newly_dirty = changed + 1, newly_dirty + was_clean
            if only and not load8(only + start + row):
                strays += was_clean
    _report(shard, block, digest, changed, newly_dirty)
    if strays:
        fetch_add(shard + STRAYS, uint64(strays))


@inline
def _scan_groups(shard: int, block: int, buffer: int) -> None:
    start, rows = block * _field(shard, BLOCK_ROWS), _rows_in(shard, block)
    group, width, bits = _field(shard, GROUP), _field(shard, WIDTH), _flags_of(shard, block)
    data, first_row = _field(shard, DATA) + start * width, _field(shard, ROW) + start
    slots = _field(shard, FINGERPRINTS) + 8 * (start // group)
    spans, span_rows = _field(shard, SPANS) + 8 * (start * width // SPAN_BYTES), SPAN_BYTES // width
    digest, changed, newly_dirty = uint64(0), 0, 0
    for span in range(-(-rows // span_rows)):
        first, address = span * span_rows, data + span * SPAN_BYTES
        size = min(span_rows, rows - first) * width
        if fingerprint(address, 0, size, address + AHEAD) == load64(spans + 8 * span):
            continue
        copy(buffer, address, size)  # Both hashes must be of the same bytes, whoever else writes.
        store64(spans + 8 * span, fingerprint(buffer, 0, size, buffer))
        unit = first // group
        for row in range(first, min(first + span_rows, rows), group):
            count = min(group, rows - row)
            new = share_of_digest(buffer + (row - first) * width, first_row + row, count, width)
            if new != load64(slots + 8 * unit):
                digest += new - load64(slots + 8 * unit)
                store64(slots + 8 * unit, new)
                changed += count
                newly_dirty += count * flags.set_one(bits, unit)
            unit += 1
    _report(shard, block, digest, changed, newly_dirty)


@inline
def _scan_marked(shard: int, block: int, ids: int) -> None:
    """Scan the rows that are marked or sampled. If deferred, the marked ones are only flagged."""
    start, rows = block * _field(shard, BLOCK_ROWS), _rows_in(shard, block)
    marks, stride = _field(shard, ONLY) + start, _field(shard, SAMPLE_STRIDE)
    deferred = _field(shard, DEFERRED)
    if deferred:
        added = flags.add_marks(_flags_of(shard, block), marks, rows)
        _report(shard, block, uint64(0), added, added)
    sampled = (_field(shard, SAMPLE_FIRST) - start) % stride if stride else rows
    # Twice as many rows as a window's may be listed: the marked ones, and the sampled ones.
    window = _WINDOW // 2 * (max(stride, 1) if deferred else 1)
    for first in range(0, rows, window):
        end, stop = ids, min(first + window, rows)
        if not deferred:
            for base in range(first, stop, 64):
                end = flags.list_word(flags.word_of_marks(marks + base, stop - base), base, end)
        while sampled < stop:
            store32(end, uint64(sampled))
            end, sampled = end + 4, sampled + stride
        _scan_rows(shard, block, (end - ids) >> 2, ids, _field(shard, WIDTH))


@inline
def _mostly_changed(shard: int, block: int) -> bool:
    """Whether every probe of a block finds a change. Usually the first probe says no."""
    group, width, stride = _field(shard, GROUP), _field(shard, WIDTH), _field(shard, STRIDE)
    start, units = block * _field(shard, BLOCK_ROWS), _rows_in(shard, block) // group
    if units < 4 * _PROBES:
        return False
    for probe in range(1, _PROBES + 1):
        # Multiples of the golden ratio spread evenly, and fall in step with no pattern of rows.
        row = start + ((probe * 0x9E3779B9 & 0xFFFFFFFF) * units >> 32) * group
        address = _field(shard, DATA) + row * stride
        if group > 1:
            new = share_of_digest(address, _field(shard, ROW) + row, group, width)
        else:
            new = fingerprint(address, _field(shard, COLUMN), width, address)
        if new == load64(_field(shard, FINGERPRINTS) + 8 * (row // group)):
            return False
    return True


@parallel_kernel
def scan(call: int) -> None:
    """Refresh the fingerprints of each block, flag the rows that differ, and count them."""
    buffer = scratch(_WINDOW_BYTES)
    while True:
        job = _next_job(call, SCAN_BYTES)
        if not job:
            return
        shard, block = _shard_of(call, job), _field(job, BLOCK)
        width, rows, only = _field(shard, WIDTH), _rows_in(shard, block), _field(shard, ONLY)
        if only and _field(shard, SAMPLE_STRIDE) != 1:
            _scan_marked(shard, block, buffer)
        elif _field(shard, DEFERRED) and not only and _mostly_changed(shard, block):
            _mark_block(shard, block, 0, True)
            fetch_add(shard + CHANGED, uint64(rows))
        elif _field(shard, GROUP) > 1:
            _scan_groups(shard, block, buffer)
        # In a narrow row the loops cost more than the bytes, and a constant width removes them.
        elif width == 4:
            _scan_rows(shard, block, rows, 0, 4)
        elif width == 8:
            _scan_rows(shard, block, rows, 0, 8)
        elif width == 16:
            _scan_rows(shard, block, rows, 0, 16)
        elif width == 32:
            _scan_rows(shard, block, rows, 0, 32)
        elif width == 64:
            _scan_rows(shard, block, rows, 0, 64)
        elif width == 128:
            _scan_rows(shard, block, rows, 0, 128)
        else:
            _scan_rows(shard, block, rows, 0, width)


@inline
def _take_flags(shard: int, start: int, stop: int, ids: int) -> int:
    """Clear the flags of a chunk's blocks. Lists the dirty rows at `ids`, and returns how many."""
    block_rows, group, end = _field(shard, BLOCK_ROWS), _field(shard, GROUP), ids
    for block in range(start // block_rows, -(-stop // block_rows)):
        bits, offset = _flags_of(shard, block), block * block_rows - start
        for base in range(0, _units_in(shard, block), 64):
            word = load64(bits + (base >> 3))
            store64(bits + (base >> 3), uint64(0))
            if ids and group == 1:
                end = flags.list_word(word, offset + base, end)
            elif ids and word:
                first = offset + base * group
                for row in range(first, min(first + 64 * group, stop - start)):
                    if word >> uint64((row - first) // group) & uint64(1):
                        store32(end, uint64(row))
                        end += 4
    return (end - ids) >> 2 if ids else stop - start


@inline
def _gather_rows(shard: int, job: int, count: int, width: int, streaming: bool) -> Word:
    """Copy and hash a chunk's rows. Returns what that adds to the digest."""
    start, out, ids = _field(job, START), _field(job, ROWS_OUT), _field(job, IDS_OUT)
    stride, column = _field(shard, STRIDE), _field(shard, COLUMN)
    data, first_row = _field(shard, DATA) + start * stride, _field(shard, ROW) + start
    slots = _field(shard, FINGERPRINTS) + 8 * start
    digest, lead = uint64(0), min(AHEAD // width + 1, _LEAD_ROWS)
    for i in range(count):
        row, ahead = i, data + i * stride + AHEAD
        if ids:
            row = int64(load32(ids + 4 * i))
            later = int64(load32(ids + 4 * min(i + lead, count - 1)))
            ahead = data + later * stride
            prefetch(slots + 8 * later)
        source = data + row * stride
        new = copy_and_fingerprint(out + i * width, source, column, width, ahead, streaming)
        digest += replace_fingerprint(slots + 8 * row, new, first_row + row)
    return digest


@inline
def _gather_groups(shard: int, job: int, count: int) -> Word:
    """Copy a chunk of a flat tensor, and hash the copy. Returns what that adds to the digest."""
    start, out, ids = _field(job, START), _field(job, ROWS_OUT), _field(job, IDS_OUT)
    group, width, digest = _field(shard, GROUP), _field(shard, WIDTH), uint64(0)
    for i in range(0, count, group):
        row, rows = start + (int64(load32(ids + 4 * i)) if ids else i), min(group, count - i)
        copy(out + i * width, _field(shard, DATA) + row * width, rows * width)
        new = share_of_digest(out + i * width, _field(shard, ROW) + row, rows, width)
        slot = _field(shard, FINGERPRINTS) + 8 * (row // group)
        if new != load64(slot):
            digest += new - load64(slot)
            store64(slot, new)
            store64(_field(shard, SPANS) + 8 * (row * width // SPAN_BYTES), uint64(0))
    for done in range(0, 0 if ids else count * width, SPAN_BYTES):
        quick = fingerprint(out + done, 0, min(SPAN_BYTES, count * width - done), out + done)
        store64(_field(shard, SPANS) + 8 * ((start * width + done) // SPAN_BYTES), quick)
    return digest


@parallel_kernel
def gather(call: int) -> None:
    """Copy dirty rows out, clear their flags, and give them the fingerprints of the copies."""
    while True:
        job = _next_job(call, GATHER_BYTES)
        if not job:
            fence()
            return
        shard = _shard_of(call, job)
        count = _take_flags(shard, _field(job, START), _field(job, STOP), _field(job, IDS_OUT))
        width = _field(shard, WIDTH)
        if _field(shard, GROUP) > 1:
            digest = _gather_groups(shard, job, count)
        elif width == 4:
            digest = _gather_rows(shard, job, count, 4, False)
        elif (width | _field(job, ROWS_OUT)) & 7:
            digest = _gather_rows(shard, job, count, width, False)
        else:
            digest = _gather_rows(shard, job, count, width, True)
        fetch_add(shard + DIGEST, digest)


@kernel("void(int64, int64, boolean)")
def mark_from(shard: int, first_unit: int, dirty: bool) -> None:
    """Set or clear the flags from one unit to the shard's end, and recount those blocks."""
    block_units = _field(shard, BLOCK_ROWS) // _field(shard, GROUP)
    blocks = -(-_field(shard, ROWS) // _field(shard, BLOCK_ROWS))
    for block in range(first_unit // block_units, blocks):
        _mark_block(shard, block, first_unit - block * block_units, dirty)


@kernel("uint64(uint64[::1], int64)")
def digest_of(fingerprints: Word, first_row: int) -> Word:
    """The digest of the adjacent rows that have these fingerprints."""
    digest = uint64(0)
    for i in range(len(fingerprints)):
        digest += fingerprints[i] * row_key(first_row + i)
    return digest
