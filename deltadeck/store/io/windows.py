"""Passing over tables in bounded memory, a few ranges at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from more_itertools import constrained_batches

from deltadeck.store.format.geometry import BLOCK_BYTES, RANGE_BLOCKS, Box
from deltadeck.store.io.sinks import Matrix

WINDOW_BYTES = BLOCK_BYTES * RANGE_BLOCKS


def windows[Item](
    items: Iterable[Item], box_of: Callable[[Item], Box]
) -> Iterator[list[tuple[Item, Matrix]]]:
    """Batches of items, none larger than a range, each with memory that the next batch reuses."""
    memory = np.empty(WINDOW_BYTES, np.uint8)
    for batch in constrained_batches(items, WINDOW_BYTES, get_len=lambda item: box_of(item).size):
        free, window = memory, []
        for item in batch:
            box = box_of(item)
            window.append((item, free[: box.size].reshape(box.rows, box.width)))
            free = free[box.size :]
        yield window
