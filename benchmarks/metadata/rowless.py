"""A folder store that has all of a large run's metadata and none of its rows."""

import threading
import time
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from deltadeck.merge.tasks import Receipt
from deltadeck.store.backends.folder import FolderStore
from deltadeck.store.format import extents, keys
from deltadeck.store.format.geometry import ID_BYTES, RANGE_BLOCKS, cut_chunks
from deltadeck.store.format.records import Chunk

OBJECT_BYTES = 16 << 20
NAMES = "data-objects.txt"
"""The file that names the data objects, which listings then show."""
_PAGE = 1000


class Rowless(FolderStore):
    """It counts requests, takes `latency` seconds for each, and makes up the ids of deltas."""

    readers = 8  # As for S3.

    def __init__(self, uri, latency=0.0):
        super().__init__(uri)
        self.requests, self._latency, self._lock = Counter(), latency, threading.Lock()

    def get(self, key, limit):
        self._request("get")
        return super().get(key, limit)

    def put(self, key, data):
        self._request("put")
        super().put(key, data)

    def create(self, key, data):
        self._request("put")
        return super().create(key, data)

    def exists(self, key):
        self._request("head")
        return bool(keys.OBJECT.fullmatch(key)) or super().exists(key)

    def read(self, key, offset, into):
        self._request("get")
        if not keys.OBJECT.fullmatch(key):
            return super().read(key, offset, into)
        count = (len(into[0]) - 8) // ID_BYTES
        jitter = np.random.default_rng(zlib.crc32(key.encode())).integers(3, size=count)
        ids = (np.arange(count) * 3 + jitter).astype("<u4").tobytes()
        into[0][:] = ids + extents.trailer(key, offset, ids)
        return None

    def entries(self, folder):
        for number, entry in enumerate(self._entries(folder)):
            if number % _PAGE == 0:
                self._request("list")
            yield entry

    def _entries(self, folder):
        yield from super().entries(folder)
        if folder == keys.OBJECTS and Path(self.uri, NAMES).exists():
            with Path(self.uri, NAMES).open() as names:
                yield from ((name.strip(), OBJECT_BYTES) for name in names)

    def _request(self, kind):
        with self._lock:
            self.requests[kind] += 1
        if self._latency:
            time.sleep(self._latency)


class Objects:
    """Gives chunks their places in data objects, as a writer does."""

    def __init__(self, name):
        self._name, self._used, self.names = name, OBJECT_BYTES, []

    def add(self, box, counts, dense=True):
        chunks = []
        for cut in cut_chunks(box, counts, dense):
            size = extents.chunk_size(cut.count, box.width, cut.sparse)
            if self._used + size > OBJECT_BYTES:
                self.names.append(self._name(len(self.names)))
                self._used = 0
            chunks.append(Chunk(self.names[-1], self._used, *cut))
            self._used += size
        return chunks


def counts(box, share, blocks=None):
    """For each block, an even number of rows that is about this share of it."""
    for block in blocks or range(box.blocks):
        rows = min(box.block_rows, box.rows - block * box.block_rows)
        yield block, rows if share == 1 else int(rows * share) // 2 * 2


def run_task(store, shards, units, point, version):
    """Stands in for the part of a merge that reads and writes rows."""
    objects, outputs = Objects(lambda _: keys.merged(point, version)), []
    for unit in units:
        box, first = shards[unit.shard].box, unit.range * RANGE_BLOCKS
        blocks = range(first, min(first + RANGE_BLOCKS, box.blocks))
        outputs.append(
            objects.add(box, counts(box, 1 if unit.into_base else 0.12, blocks), unit.into_base)
        )
    return Receipt(outputs)
