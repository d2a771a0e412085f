"""One table's cache in a GPU's memory."""

import torch

from deltadeck.mirror.version import Patch, Table, take
from deltadeck.serve.cache import sets as layout
from deltadeck.serve.cache.sets import EPOCH, HALF_LIFE, WAYS, WHOLE
from deltadeck.store.io.windows import WINDOW_BYTES


class GpuCache:
    def __init__(self, device: torch.device, table: Table, sets: int) -> None:
        self.table, self.sets = table, sets
        rows, self.width = table.matrix.shape
        slots = max(sets, 0) * WAYS
        with torch.inference_mode(False):  # Other threads write to these.
            if sets == WHOLE:
                self._data = torch.from_numpy(table.matrix).to(device, copy=True)
            else:
                self._data = torch.empty((slots, self.width), dtype=torch.uint8, device=device)
            words = torch.zeros((3, slots), dtype=torch.int32, device=device)
        self._tags, self._scores, _ = words
        self._addresses = self._data.data_ptr(), *(part.data_ptr() for part in words)
        self._rows, self._misses, self._weight = rows, 0, layout.FIRST_WEIGHT

    def fields(self, unit: int) -> tuple[int, ...]:
        """How its line in a call begins."""
        return self._rows, self.width // unit, self.sets, *self._addresses, self._weight

    def age(self, misses: int) -> None:
        self._misses += misses
        if self._misses >= EPOCH * HALF_LIFE * WAYS * self.sets:
            self._scores >>= EPOCH
            self._misses = 0
        self._weight = layout.weight_at(self._misses, self.sets)

    def update(self, patch: Patch) -> None:
        """Only the rows that it holds are copied to the device."""
        device, step = self._data.device, WINDOW_BYTES // max(self.width, 4 * WAYS)
        for start in range(0, len(patch.ids) if self.sets else 0, step):
            ids, rows = patch.ids[start:][:step], patch.rows[start:][:step]
            slots = torch.from_numpy(ids).to(device)
            if self.sets != WHOLE:
                sets = layout.set_of(slots, self.sets)
                held = self._tags.view(-1, WAYS)[sets] == (slots + 1)[:, None]
                which, way = held.nonzero(as_tuple=True)
                slots, rows = sets[which] * WAYS + way, take(rows, which.cpu().numpy())
            self._data.index_copy_(0, slots, torch.from_numpy(rows).to(device))
