"""The Numba kernel that marks the rows which one batch of a table-batched lookup names."""

from numba import int64, uint64

from deltadeck.fingerprint.intrinsics import load32, load64, prefetch, store8
from deltadeck.fingerprint.jit import inline, kernel

_LEAD = 32
"""How many ids ahead of their use the marks are prefetched."""


@inline
def _item(array: int, size: int, number: int) -> int:
    return int64(load64(array + 8 * number) if size == 8 else load32(array + 4 * number))  # type: ignore[no-any-return]


@kernel("void(" + ", ".join(["int64"] * 10) + ")")
def mark_features(
    marks: int,
    rows: int,
    starts: int,
    features: int,
    ids: int,
    id_size: int,
    count: int,
    offsets: int,
    offset_size: int,
    bags: int,
) -> None:
    """Each feature has `bags` bags of ids, and its table's marks begin at its start.

    All arrays are given by address. An id out of range marks some other row, which is harmless.
    """
    begin = 0
    for feature in range(features):
        first, last = _item(starts, 8, feature), feature == features - 1
        end = count if last else min(_item(offsets, offset_size, (feature + 1) * bags), count)
        store8(marks + min(first, rows - 1), uint64(1))  # FBGEMM takes such an id for row 0.
        for number in range(begin, end):
            prefetch(marks + first + _item(ids, id_size, min(number + _LEAD, end - 1)))
            store8(marks + min(max(first + _item(ids, id_size, number), 0), rows - 1), uint64(1))
        begin = max(end, begin)
