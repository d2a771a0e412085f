import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltadeck.fingerprint.cpu import CpuEngine, Span
from deltadeck.fingerprint.tracker import Copy, Rows
from deltadeck.store.format.geometry import BLOCK_BYTES, Box, Cut
from deltadeck.verify import kernels as k
from tests.fingerprint import reference

ENGINE = CpuEngine(threads=2)


def prints_of(matrix):
    matrix = np.ascontiguousarray(matrix).view(np.uint8)
    tracker = ENGINE.track(Box(0, len(matrix), 0, matrix.shape[1]))
    ENGINE.scan([Rows(tracker, Span.of(matrix))])
    return tracker.fingerprints


@settings(max_examples=5)
@given(st.integers(0, 2**40), st.integers(0, 999), st.integers(0, 5))
def test_kernel_computes_the_specified_hash_at_every_width(row, column, margin):
    for width in range(1, 400):
        wide = np.random.default_rng(width).integers(0, 256, (9, margin + width), np.uint8)
        matrix, box = wide[:, margin:], Box(row, 9, column, width)
        assert ENGINE.digest(matrix, box) == reference.digest(matrix, box), width


def test_digests_add_up_across_row_and_column_shards():
    matrix = np.random.default_rng(0).integers(0, 256, (50, 100), np.uint8)
    boxes = [Box(0, 20, 0, 32), Box(0, 20, 32, 68), Box(20, 30, 0, 100)]
    parts = [ENGINE.digest(matrix[r : r + n, c : c + w], Box(r, n, c, w)) for r, n, c, w in boxes]
    assert sum(parts) % 2**64 == ENGINE.digest(matrix, Box(0, 50, 0, 100))


def test_digest_changes_when_two_rows_trade_places():
    matrix, box = np.arange(64, dtype=np.uint8).reshape(4, 16), Box(0, 4, 0, 16)
    assert ENGINE.digest(matrix, box) != ENGINE.digest(matrix[[1, 0, 2, 3]], box)


@pytest.mark.parametrize("fill", ["random", "zeros", "ones"])
def test_near_misses_never_collide(fill):
    rng, count, width = np.random.default_rng(1), 200_000, 16
    rows = {"random": rng.standard_normal, "zeros": np.zeros, "ones": np.ones}[fill]((count, width))
    rows, every = rows.astype(np.float32), np.arange(count)
    first = rng.integers(width, size=count)
    second = (first + rng.integers(1, width, count)) % width
    flipped, ulp, balanced, swapped = (rows.copy() for _ in range(4))
    flipped[every, first] *= -1
    flipped[every, second] *= -1
    ulp.view(np.int32)[every, first] += 1
    balanced.view(np.int32)[every, first] += 1
    balanced.view(np.int32)[every, second] -= 1
    swapped[every, first], swapped[every, second] = ulp[every, second], ulp[every, first]
    original = prints_of(rows)
    for variant in (-rows, flipped, ulp, balanced, swapped):
        assert not (prints_of(variant) == original).any()


def take(rows, stored):
    """Gather every dirty row, and lay it on `stored` as a reader would. Returns their numbers."""
    tracker, taken = rows.tracker, []
    width = tracker.box.width
    for cut in list(tracker.cuts()):
        size = cut.count * width
        arena = np.full(size + 4 * cut.count + 8, 0xEE, np.uint8)
        ENGINE.gather([Copy(rows, cut, 0, size)], arena)
        tracker.clear(cut)
        ids = arena[size:-8].view("<u4") if cut.sparse else np.arange(cut.count)
        assert (arena[-8:] == 0xEE).all()
        stored[cut.start + ids] = arena[:size].reshape(-1, width)
        taken += (cut.start + ids).tolist()
    assert not tracker.dirty.any()
    return taken


def tracked(matrix, row=7, group=1):
    """The rows of a matrix that has been stored, and that stored copy."""
    rows = Rows(ENGINE.track(Box(row, len(matrix), 0, matrix.shape[1]), group), Span.of(matrix))
    ENGINE.scan([rows])
    ENGINE.mark_all(rows.tracker, False)
    return rows, matrix.copy()


def noise(count, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, width), np.uint8)


@pytest.mark.parametrize("width", [3, 4, 8, 16, 24, 32, 40, 64, 128, 333])
def test_scan_and_gather_take_exactly_the_changed_rows_across_blocks(width):
    matrix = noise(9_000_001 // width, width)
    rows, stored = tracked(matrix)
    some = np.random.default_rng(2).integers(len(matrix), size=5000)
    changed = np.unique([0, len(matrix) - 1, *some])
    matrix[changed, -1] ^= 1
    ENGINE.scan([rows])
    assert rows.tracker.changed == rows.tracker.counts.sum() == len(changed)

    matrix[changed[0]] = 9  # After the scan, as in a pre-copy or under a concurrent writer.
    assert take(rows, stored) == changed.tolist()
    assert np.array_equal(stored, matrix)
    assert rows.tracker.digest == ENGINE.digest(matrix, rows.tracker.box)


@settings(max_examples=40)
@given(
    st.data(),
    st.sampled_from([(1, 64), (2, 32), (4, 16), (8, 8), (16, 4), (4, 1), (72, 1), (700, 1)]),
)
def test_the_digest_is_of_the_rows_taken_through_resizes_and_late_writes(data, layout):
    (width, group), rng = layout, np.random.default_rng(data.draw(st.integers(0, 99)))
    block = BLOCK_BYTES // width
    sizes = st.one_of(st.integers(0, 3000), st.integers(block - 100, block + 100))
    matrix = noise(data.draw(sizes), width)
    rows, stored = tracked(matrix, group=group)
    for _ in range(3):
        kept, size = len(matrix), data.draw(st.one_of(st.just(len(matrix)), sizes))
        matrix = np.concatenate([matrix[:size], noise(max(size - kept, 0), width, 1)])
        stored = np.concatenate([stored[:size], np.zeros_like(matrix[kept:])])
        box = Box(data.draw(st.sampled_from([7, 8])), size, 0, width)
        rows = Rows(ENGINE.resize(rows.tracker, box), Span.of(matrix))
        rows.deferred = data.draw(st.booleans())
        matrix[rng.random(size) < data.draw(st.sampled_from([0, 0.001, 0.5, 1])), 0] += 1
        ENGINE.scan([rows])
        if data.draw(st.booleans()):
            take(rows, stored)
            assert np.array_equal(stored, matrix)
            assert rows.tracker.digest == ENGINE.digest(stored, box)
    matrix[::3, 0] += 1
    take(rows, stored)
    assert rows.tracker.digest == ENGINE.digest(stored, box)


def test_a_deferred_scan_skips_only_the_blocks_that_changed_almost_whole():
    matrix = noise(3 * BLOCK_BYTES // 64, 64)
    rows, _ = tracked(matrix)
    block, before = len(matrix) // 3, rows.tracker.fingerprints.copy()
    matrix[:block] += 1
    matrix[block : 2 * block : 2] += 1
    rows.deferred = True
    ENGINE.scan([rows])
    assert rows.tracker.counts.tolist() == [block, block // 2, 0]
    assert np.array_equal(rows.tracker.fingerprints[:block], before[:block])


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(("sample", "strays"), [(None, []), ((5, 1000), [30_005]), ((0, 1), None)])
def test_scan_of_marked_rows_reads_only_them_and_the_sample(deferred, sample, strays):
    matrix, marked, unmarked = noise(40_001, 128), [3, 20_005, 40_000], [77, 30_005]
    rows, stored = tracked(matrix)
    strays = unmarked if strays is None else strays
    rows.only, rows.sample, rows.deferred = np.zeros(len(matrix), np.bool_), sample, deferred
    rows.only[marked] = True
    matrix[marked + unmarked] += 1
    ENGINE.scan([rows])
    assert rows.tracker.strays == len(strays)
    assert take(rows, stored) == sorted(marked + strays)
    assert rows.tracker.digest == ENGINE.digest(stored, rows.tracker.box)


@pytest.mark.parametrize(("offset", "count"), [(0, 3), (8, 9), (24, 70_000)])
def test_whole_blocks_are_copied_to_any_alignment(offset, count):
    matrix = np.random.default_rng(3).integers(0, 256, (count, 7), np.uint8)
    rows, arena = (
        Rows(ENGINE.track(Box(0, count, 0, 7)), Span.of(matrix)),
        np.zeros(1 << 19, np.uint8),
    )
    ENGINE.gather([Copy(rows, Cut(0, count, count, False), offset, 0)], arena)
    assert arena.tobytes() == (bytes(offset) + matrix.tobytes()).ljust(len(arena), b"\0")


def test_a_forked_child_scans_without_its_parents_threads():
    matrix, box = np.ones((100_000, 64), np.uint8), Box(0, 100_000, 0, 64)
    digest = ENGINE.digest(matrix, box)
    if not (child := os.fork()):
        os._exit(ENGINE.digest(matrix, box) != digest)
    assert os.waitpid(child, 0)[1] == 0


def test_a_write_that_was_copied_and_then_undone_is_found_in_a_flat_tensor():
    matrix = noise(100_000, 4)
    rows, stored = tracked(matrix, group=16)
    matrix[500] += 1
    ENGINE.scan([rows])
    matrix[500] += 1
    take(rows, stored)
    matrix[500] -= 1
    ENGINE.scan([rows])
    assert take(rows, stored) == list(range(496, 512))
    assert np.array_equal(stored, matrix)


@pytest.mark.parametrize("width", [4, 24, 64])
@pytest.mark.parametrize(("stored", "rows"), [(10, 10), (11, 30), (30, 10)])
def test_a_block_that_was_resized_is_read_only_as_far_as_it_was_stored(width, stored, rows):
    source, target = noise(40, width, 1), noise(40, width, 2)
    expected = np.concatenate([source[: min(stored, rows)], target[min(stored, rows) :]])
    job = np.zeros((1, k.FIELDS), np.int64)
    job[0, [k.DATA, k.STRIDE, k.WIDTH, k.ROWS]] = target.ctypes.data, width, width, rows
    job[0, [k.SOURCE, k.STOP, k.COUNT, k.BLOCK_ROWS]] = source.ctypes.data, stored, stored, 100
    k.lay(job, np.zeros(1, np.int64))
    assert np.array_equal(target, expected)
    digest = reference.digest(expected[:rows], Box(0, rows, 0, width))
    assert int(job[0, k.DIGEST]) % 2**64 == digest
