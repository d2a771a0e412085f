import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltadeck.fingerprint.cpu import CpuEngine, Span
from deltadeck.fingerprint.tracker import Copy, Rows
from deltadeck.store.format.geometry import Box, Cut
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


def test_scan_and_gather_take_exactly_the_changed_rows_across_blocks():
    rng = np.random.default_rng(2)
    matrix = rng.integers(0, 256, (300_001, 40), np.uint8)
    tracker = ENGINE.track(Box(7, len(matrix), 0, 40))
    rows = Rows(tracker, Span.of(matrix))
    ENGINE.scan([rows])
    tracker.mark_all(False)
    changed = np.unique([0, len(matrix) - 1, *rng.integers(len(matrix), size=5000)])
    matrix[changed, 39] ^= 1
    ENGINE.scan([rows])
    assert tracker.changed == tracker.counts.sum() == len(changed)

    matrix[changed[0]] = 9  # After the scan, as in a pre-copy.
    (cut,) = tracker.cuts()
    arena = np.zeros(44 * cut.count, np.uint8)
    ENGINE.gather([Copy(rows, cut, 0, 40 * cut.count)], arena, rehash=True)
    assert np.array_equal(arena[40 * cut.count :].view("<u4"), changed)
    assert np.array_equal(arena[: 40 * cut.count].reshape(-1, 40), matrix[changed])
    assert not tracker.dirty.any()
    assert tracker.digest == ENGINE.digest(matrix, tracker.box)


def test_scan_of_flagged_rows_reads_no_others():
    matrix, only = np.ones((40_000, 8), np.uint8), np.zeros(40_000, np.bool_)
    only[[3, 20_000, 39_999]] = True
    tracker = ENGINE.track(Box(0, 40_000, 0, 8))
    ENGINE.scan([Rows(tracker, Span.of(matrix), only)])
    assert np.array_equal(tracker.dirty, only)


@pytest.mark.parametrize(("offset", "count"), [(0, 3), (8, 9), (24, 70_000)])
def test_whole_blocks_are_copied_to_any_alignment(offset, count):
    matrix = np.random.default_rng(3).integers(0, 256, (count, 7), np.uint8)
    rows, arena = (
        Rows(ENGINE.track(Box(0, count, 0, 7)), Span.of(matrix)),
        np.zeros(1 << 19, np.uint8),
    )
    ENGINE.gather([Copy(rows, Cut(0, count, count, False), offset, 0)], arena, rehash=False)
    assert arena.tobytes() == (bytes(offset) + matrix.tobytes()).ljust(len(arena), b"\0")


def test_a_forked_child_scans_without_its_parents_threads():
    matrix, box = np.ones((100_000, 64), np.uint8), Box(0, 100_000, 0, 64)
    digest = ENGINE.digest(matrix, box)
    if not (child := os.fork()):
        os._exit(ENGINE.digest(matrix, box) != digest)
    assert os.waitpid(child, 0)[1] == 0
