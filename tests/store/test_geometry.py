import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltadeck.store.format.geometry import BLOCK_BYTES, Box, cut_chunks, shard_box, whole_box


@given(st.integers(1, BLOCK_BYTES), st.lists(st.floats(0, 1), min_size=1, max_size=40))
def test_chunks_hold_every_dirty_row_in_little_more_than_its_bytes(width, shares):
    block_rows = Box(0, 0, 0, width).block_rows
    box = Box(0, block_rows * len(shares), 0, width)
    counts = np.array([round(share * block_rows) for share in shares])
    cuts = list(cut_chunks(box, [(block, int(n)) for block, n in enumerate(counts) if n]))
    held = 0
    for cut in cuts:
        dirty = counts[cut.start // block_rows : cut.stop // block_rows].sum()
        assert cut.count == (dirty if cut.sparse else block_rows)
        assert cut.count * width <= min(BLOCK_BYTES, 1.05 * dirty * (width + 4))
        assert cut.start // box.range_rows == (cut.stop - 1) // box.range_rows
        held += dirty
    assert held == counts.sum()


@pytest.mark.parametrize(
    ("shape", "box"),
    [
        ((), (0, 1, 0, 4)),
        ((7,), (0, 7, 0, 4)),
        ((7, 2, 3), (0, 7, 0, 24)),
        ((2, 3, 2**20), (0, 6, 0, 2**22)),
    ],
)
def test_a_tensor_is_a_matrix_whose_rows_fit_a_block(shape, box):
    assert whole_box(shape, 4) == box


def test_only_slices_that_are_rectangles_have_a_box():
    assert shard_box((10, 4, 3), 2, (5, 1, 0), (5, 2, 3)) == Box(5, 5, 6, 12)
    assert shard_box((10, 4, 3), 2, (0, 0, 1), (10, 4, 2)) is None
