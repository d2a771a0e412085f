"""From a table's rows of bytes to slices of its tensor, which is how other formats cut it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from deltadeck.store.format.geometry import Box, row_dims
from deltadeck.store.io.sinks import Matrix


def slices_of(
    matrix: Matrix, box: Box, shape: Sequence[int], dtype: torch.dtype
) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """Yield whole rows as tensors on the same memory, each with its offsets in the table.

    There are several only where rows count over more than one dimension.
    """
    if not shape:
        yield (), torch.frombuffer(matrix.data, dtype=dtype).view(())
        return
    dims, done = row_dims(shape, dtype.itemsize), 0
    while done < box.rows:
        corner = tuple(map(int, np.unravel_index(box.row + done, shape[:dims])))
        count = min(shape[dims - 1] - corner[-1], box.rows - done)
        flat = torch.frombuffer(matrix[done : done + count].data, dtype=dtype)
        offsets = corner + (0,) * (len(shape) - dims)
        yield offsets, flat.view(*(1,) * (dims - 1), count, *shape[dims:])
        done += count
