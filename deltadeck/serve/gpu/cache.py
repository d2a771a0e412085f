"""One table's cache in a GPU's memory."""

import copy
from typing import Self

import numpy as np
import torch

from deltadeck.mirror.version import Ids, LocalTable, RowPatch, take
from deltadeck.serve.cache import sets as layout
from deltadeck.serve.cache.sets import EPOCH, HALF_LIFE, SLOT_BYTES, WAYS, WHOLE
from deltadeck.store.io.windows import WINDOW_BYTES

_AGINGS = 16
"""How many times in a half-life the weight is brought up to date."""


def set_bytes(width: int) -> int:
    return WAYS * (width + SLOT_BYTES)


class GpuCache:
    """Only `fields`, `note_misses` and `age` are for lookups. The rest waits for the device."""

    def __init__(self, device: torch.device, table: LocalTable, sets: int, first_rows: Ids) -> None:
        self.table, self.sets, self._device = table, sets, device
        self.width, slots = table.matrix.shape[1], max(sets, 0) * WAYS
        shape = table.capacity if sets == WHOLE else slots, self.width
        # Other threads write to these, which inference mode would forbid.
        with torch.cuda.device(device), torch.inference_mode(False):
            self._data = torch.empty(shape, dtype=torch.uint8, device=device)
            words = torch.zeros((3, slots), dtype=torch.int32, device=device)
            self._tags, self._scores, _ = words
            if sets == WHOLE:
                self._data[: len(table.matrix)].copy_(torch.from_numpy(table.matrix))
            elif sets and len(first_rows):
                self._prefill(first_rows[first_rows < len(table.matrix)])
        self._addresses = self._data.data_ptr(), *(part.data_ptr() for part in words)
        self._misses, self._aged_at, self.weight = 0, 0, layout.FIRST_WEIGHT

    def fields(self, unit: int) -> tuple[int, ...]:
        """How its line in a call begins."""
        return len(self.table.matrix), self.width // unit, self.sets, *self._addresses, self.weight

    def note_misses(self, misses: int) -> bool:
        """True if it is time for `age`."""
        self._misses += misses
        return _AGINGS * (self._misses - self._aged_at) >= HALF_LIFE * WAYS * self.sets > 0

    def age(self) -> None:
        """Raise the weight of a hit. It may launch a kernel."""
        if self._misses >= EPOCH * HALF_LIFE * WAYS * self.sets:
            self._scores >>= EPOCH
            self._misses = 0
        self._aged_at = misses = min(self._misses, EPOCH * HALF_LIFE * WAYS * self.sets)
        self.weight = layout.weight_at(misses, self.sets)

    def held_rows(self) -> Ids:
        with torch.cuda.device(self._device):
            tags = self._tags.cpu().numpy().astype(np.int64)
        return np.unique(tags[tags > 0] - 1)

    def grown(self, table: LocalTable) -> Self:
        tail = slice(len(self.table.matrix), len(table.matrix))
        if self.sets == WHOLE:
            with torch.cuda.device(self._device):
                self._data[tail].copy_(torch.from_numpy(table.matrix[tail]))
        cache = copy.copy(self)
        cache.table = table
        return cache

    def update(self, patch: RowPatch) -> None:
        """Only the rows that it holds are copied to the device."""
        device, step = self._device, WINDOW_BYTES // max(self.width, 4 * WAYS)
        with torch.cuda.device(device):
            for start in range(0, len(patch.ids) if self.sets else 0, step):
                ids, rows = patch.ids[start:][:step], patch.rows[start:][:step]
                slots = torch.from_numpy(ids).to(device)
                if self.sets != WHOLE:
                    sets = layout.set_of(slots, self.sets)
                    held = self._tags.view(-1, WAYS)[sets] == (slots + 1)[:, None]
                    which, way = held.nonzero(as_tuple=True)
                    slots, rows = sets[which] * WAYS + way, take(rows, which.cpu().numpy())
                self._data.index_copy_(0, slots, torch.from_numpy(rows).to(device))

    def _prefill(self, ids: Ids) -> None:
        ids = ids[np.argsort(layout.set_of(ids, self.sets))]
        sets, tags = layout.set_of(ids, self.sets), np.zeros(self.sets * WAYS, np.int32)
        ways = np.arange(len(ids)) - sets.searchsorted(sets)
        tags[(sets * WAYS + ways)[ways < WAYS]] = ids[ways < WAYS] + 1
        self._tags.copy_(torch.from_numpy(tags))
        for start in range(0, len(tags), step := WINDOW_BYTES // self.width):
            rows = take(self.table.matrix, tags[start : start + step].astype(np.int64) - 1)
            self._data[start : start + step].copy_(torch.from_numpy(rows))
