"""Stored rows reach a tensor on a GPU through here."""

import torch

from deltadeck.store.format.geometry import Box
from deltadeck.store.io.sinks import Index, Matrix


class DeviceSink:
    """Rows on a GPU. They pass through pinned memory, which torch's allocator reuses."""

    def __init__(self, matrix: torch.Tensor, box: Box) -> None:
        self._matrix, self.box = matrix, box
        self._stream = torch.cuda.current_stream(matrix.device) if matrix.is_cuda else None

    def place(self, rows: slice) -> memoryview | None:
        return None

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        device = self._matrix.device
        with torch.cuda.stream(self._stream), torch.inference_mode():
            host = torch.empty(
                data.shape, dtype=torch.uint8, device="cpu", pin_memory=self._matrix.is_cuda
            )
            host.numpy()[:] = data
            target = self._matrix[:, columns]
            if isinstance(rows, slice):
                target[rows].copy_(host)
            else:
                target.index_copy_(0, torch.from_numpy(rows).to(device), host.to(device))
