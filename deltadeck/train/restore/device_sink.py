"""Uploads stored rows into a tensor on a GPU, while the readers go on to their next chunks."""

import threading

import numpy as np
import torch

from deltadeck.store.format.geometry import Box
from deltadeck.store.io.sinks import Index, Matrix

_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_enqueuing = threading.Lock()
"""Held while a chunk has temporary GPU memory, so that all readers together need one chunk's."""
_reader = threading.local()


class DeviceSink:
    """Writes are queued on the stream that was current when it was made, so they stay in order."""

    def __init__(self, matrix: torch.Tensor, box: Box) -> None:
        self._matrix, self.box = matrix, box
        self._stream = torch.cuda.current_stream(matrix.device)

    def place(self, rows: slice) -> memoryview | None:
        return None

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        device = self._matrix.device
        # The device comes first: leaving a stream would open a context on this thread's GPU 0.
        with torch.cuda.device(device), torch.cuda.stream(self._stream), torch.inference_mode():
            host = _pinned_copy(data, torch.uint8)
            if upload := getattr(_reader, "upload", None):
                upload.synchronize()  # This bounds the pinned memory at two chunks for a reader.
            target = self._matrix[:, columns]
            with _enqueuing:
                if isinstance(rows, slice):
                    target[rows].copy_(host, non_blocking=True)
                else:
                    ids = _pinned_copy(rows, torch.int64).to(device, non_blocking=True)
                    target = _as_widest(target)
                    target.index_copy_(
                        0, ids, host.view(target.dtype).to(device, non_blocking=True)
                    )
            _reader.upload = self._stream.record_event()


def _pinned_copy(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """torch's allocator reuses this memory, but only once its upload has finished."""
    pinned = torch.empty(array.shape, dtype=dtype, device="cpu", pin_memory=True)
    pinned.numpy()[:] = array
    return pinned


def _as_widest(matrix: torch.Tensor) -> torch.Tensor:
    """The same bytes as the widest integers that their alignment allows, which copy fastest."""
    bits = matrix.data_ptr() | int(matrix.storage_offset()) | matrix.stride(0) | matrix.shape[1] | 8
    return matrix.view(_INTEGERS[bits & -bits])
