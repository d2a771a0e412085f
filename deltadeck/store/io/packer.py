"""Packs chunks into data objects, for writers that have no sidecar: merges and imports."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from deltadeck.store.backends.interface import Store
from deltadeck.store.format import extents
from deltadeck.store.format.geometry import ID_BYTES, Cut
from deltadeck.store.format.records import Chunk
from deltadeck.store.io import pages
from deltadeck.store.io.sinks import Matrix, as_items

_OBJECT_BYTES = 32 << 20


class Packer:
    def __init__(self, store: Store, names: Iterator[str]) -> None:
        self._store, self._names = store, names
        self._memory = pages.aligned(_OBJECT_BYTES)
        self._key, self._used = next(names), 0

    def add(self, cut: Cut, rows: Matrix, touched: NDArray[np.bool_] | None = None) -> Chunk:
        """`rows` cover the cut from start to stop; `touched` flags those of a sparse one."""
        width = rows.shape[1]
        size = extents.chunk_size(cut.count, width, cut.sparse)
        if self._used + size > _OBJECT_BYTES:
            self.flush()
        offset, self._used = self._used, self._used + size
        out = self._memory[offset:][: cut.count * width].reshape(-1, width)
        if cut.sparse and touched is not None:
            ids = np.flatnonzero(touched)
            np.take(as_items(rows), ids, out=as_items(out), mode="clip")
            start = offset + extents.extent_size(out.size)
            self._memory[start:][: cut.count * ID_BYTES].view("<u4")[:] = ids
        else:
            out[:] = rows
        extents.seal(self._key, self._memory.data, offset, cut.count, width, cut.sparse)
        return Chunk(self._key, offset, *cut)

    def flush(self) -> None:
        if self._used:
            self._store.put(self._key, self._memory[: self._used].data)
            self._key, self._used = next(self._names), 0
