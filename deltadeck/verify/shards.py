"""Reads whole shards into host memory, and proves them in the same pass over their bytes.

The digest covers every byte that ends up in memory, so the objects' checksums are not computed.
The caller reads a shard that fails again with them, which names the damaged object.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.store.backends.interface import CutShort, Readable
from deltadeck.store.format import extents
from deltadeck.store.format.geometry import ID_BYTES, RANGE_BLOCKS
from deltadeck.store.format.records import Shard
from deltadeck.store.io import pages
from deltadeck.store.io.reader import BATCH_BYTES, GAP_BYTES
from deltadeck.verify import kernels as k

Numbers = NDArray[np.int64]
_HELD_BYTES = 128 << 20
"""About the most bytes of deltas that wait in memory for the blocks below them."""
_IN_PLACE_BYTES = 64 << 10
"""A smaller block is not worth a buffer of its own in a request."""


class Target(NamedTuple):
    """Where a shard goes. The caller keeps this memory alive."""

    shard: Shard
    address: int
    stride: int
    fingerprints: int = 0
    """If not 0, the address of a word for each row, which receives the row's fingerprint."""


class Loaded(NamedTuple):
    digests: list[int]
    """Of what each target now holds."""
    wrong: list[Shard]
    """The shards that do not have their digests."""
    size: int
    objects: list[str]


def load_shards(
    store: Readable,
    targets: Sequence[Target],
    advance: Callable[[int], object] | None = None,
    threads: int | None = None,
) -> Loaded:
    """Fill the targets. `advance` is told of the stored bytes as they are read."""
    plan = _Plan(store, targets, advance)
    if len(plan.jobs):
        threads = max(store.readers, threads or 1)
        pool = ThreadPoolExecutor(threads, "deltadeck-read")
        try:
            for window in plan.windows():
                held = list(pool.map(plan.lay_blocks, window))
                list(pool.map(lambda part: k.lay(plan.jobs, part), plan.deltas(window, threads)))
                held.clear()
        finally:
            pool.shutdown(cancel_futures=True)  # It waits: the threads hold bare addresses.
    digests = np.zeros(len(targets), np.uint64)
    np.add.at(digests, plan.jobs[:, k.SHARD], plan.jobs[:, k.DIGEST].astype(np.uint64))
    pairs = zip(targets, digests.tolist(), strict=True)
    wrong = [target.shard for target, digest in pairs if digest != target.shard.digest]
    return Loaded(digests.tolist(), wrong, int(plan.sizes.sum()), plan.objects)


class _Plan:
    """A job for each chunk, in the order of the objects, which is how chunks lie on each other.

    Each block gets only its newest dense chunk, so those may be laid in any order. Sparse chunks
    follow, in order within each range, and skip the rows that a newer dense chunk has set.
    """

    def __init__(
        self, store: Readable, targets: Sequence[Target], advance: Callable[[int], object] | None
    ) -> None:
        self._store, self._advance = store, advance
        chunks = [chunk for target in targets for chunk in target.shard.chunks]
        self.objects = sorted({chunk.object for chunk in chunks})
        numbers = {key: number for number, key in enumerate(self.objects)}
        shards = np.array(
            [(*target[1:], *target.shard.box) for target in targets], np.int64
        ).reshape(len(targets), k.BLOCK_ROWS)
        block_rows = np.array([target.shard.box.block_rows for target in targets], np.int64)
        blocks = -(-shards[:, k.ROWS] // block_rows)
        first_blocks, self._bases = blocks.cumsum() - blocks, np.full(blocks.sum(), -1)

        jobs = np.zeros((len(chunks), k.FIELDS), np.int64)
        shard = np.arange(len(targets)).repeat([len(target.shard.chunks) for target in targets])
        jobs[:, : k.BLOCK_ROWS], jobs[:, k.BLOCK_ROWS] = shards[shard], block_rows[shard]
        jobs[:, k.BASES] = self._bases.ctypes.data + 8 * first_blocks[shard]
        jobs[:, k.SHARD], jobs[:, k.ORDER] = shard, np.arange(len(chunks))
        fields = [
            number
            for c in chunks
            for number in (numbers[c.object], c.offset, c.start, c.stop, c.count, c.sparse)
        ]
        jobs[:, k.OBJECT : k.SHARD] = np.array(fields, np.int64).reshape(-1, k.SHARD - k.OBJECT)

        jobs = jobs[jobs[:, k.START] < jobs[:, k.ROWS]]  # The shard may have shrunk.
        block = first_blocks[jobs[:, k.SHARD]] + jobs[:, k.START] // jobs[:, k.BLOCK_ROWS]
        dense = jobs[:, k.SPARSE] == 0
        np.maximum.at(self._bases, block[dense], jobs[dense, k.ORDER])
        jobs = jobs[~dense | (self._bases[block] == jobs[:, k.ORDER])]
        self.jobs = jobs = jobs[np.lexsort((jobs[:, k.OFFSET], jobs[:, k.OBJECT]))]
        self._sparse = jobs[:, k.SPARSE] != 0
        count, extent = jobs[:, k.COUNT], extents.extent_size
        self.sizes = extent(count * jobs[:, k.WIDTH]) + self._sparse * extent(count * ID_BYTES)

    def windows(self) -> list[list[slice]]:
        """Batches of neighbouring chunks, grouped so that each group's deltas fit in memory."""
        objects, starts = self.jobs[:, k.OBJECT], self.jobs[:, k.OFFSET]
        stops = starts + self.sizes
        gaps = starts[1:] - stops[:-1]
        apart = (np.diff(objects) != 0) | (gaps < 0) | (gaps > GAP_BYTES)
        firsts = np.flatnonzero(np.r_[True, apart | (np.diff(starts // BATCH_BYTES) != 0)])
        ends = np.r_[firsts[1:], len(starts)]
        held = (stops[ends - 1] - starts[firsts]) * np.logical_or.reduceat(self._sparse, firsts)
        windows: dict[int, list[slice]] = {}
        for first, end, window in np.c_[firsts, ends, held.cumsum() // _HELD_BYTES].tolist():
            windows.setdefault(window, []).append(slice(first, end))
        return list(windows.values())

    def lay_blocks(self, batch: slice) -> object:
        """Fetch a batch and lay its dense chunks. Returns the memory that holds its sparse ones."""
        memory, sparse = self._fetch(batch), self._sparse[batch]
        k.lay(self.jobs, batch.start + np.flatnonzero(~sparse))
        if self._advance:
            self._advance(int(self.sizes[batch].sum()))
        return memory if sparse.any() else None

    def deltas(self, window: list[slice], threads: int) -> list[Numbers]:
        """The window's sparse jobs, in lists that share no range and so may run side by side."""
        first = window[0].start
        numbers = first + np.flatnonzero(self._sparse[first : window[-1].stop])
        if not len(numbers):
            return []
        jobs = self.jobs[numbers]
        ranges = jobs[:, k.START] // (jobs[:, k.BLOCK_ROWS] * RANGE_BLOCKS)
        order = np.lexsort((jobs[:, k.ORDER], ranges, jobs[:, k.SHARD]))
        numbers, places = numbers[order], np.c_[jobs[:, k.SHARD], ranges][order]
        cuts = 1 + np.flatnonzero(np.diff(places, axis=0).any(1))
        done = self.sizes[numbers].cumsum()
        shares = done[cuts - 1] * 2 * threads // done[-1]
        return np.split(numbers, cuts[np.diff(shares, prepend=0) > 0])

    def _fetch(self, batch: slice) -> object:
        """Set the jobs' sources: in the mapped object, or in what is read of it."""
        jobs, store = self.jobs[batch], self._store
        key, offsets = self.objects[jobs[0, k.OBJECT]], jobs[:, k.OFFSET]
        start, stop = int(offsets[0]), int(offsets[-1] + self.sizes[batch.stop - 1])
        if (mapped := store.map(key)) is not None:
            if len(mapped) < stop:
                raise CutShort(store.uri, key)
            address = np.frombuffer(mapped, np.uint8).ctypes.data
            if pages.populate(address + start, stop - start):
                jobs[:, k.SOURCE] = address + offsets
                return mapped
        scratch = np.empty(stop - start, np.uint8)
        jobs[:, k.SOURCE] = scratch.ctypes.data + offsets - start
        sizes = jobs[:, k.COUNT] * jobs[:, k.WIDTH]
        whole = (jobs[:, k.STRIDE] == jobs[:, k.WIDTH]) & (jobs[:, k.STOP] <= jobs[:, k.ROWS])
        buffers, filled = [], 0
        for number in np.flatnonzero(whole & ~self._sparse[batch] & (sizes >= _IN_PLACE_BYTES)):
            job, size, at = jobs[number], int(sizes[number]), int(offsets[number]) - start
            job[k.SOURCE] = job[k.DATA] + job[k.START] * job[k.STRIDE]
            place = (ctypes.c_ubyte * size).from_address(int(job[k.SOURCE]))
            buffers += [scratch.data[filled:at], memoryview(place).cast("B")]
            filled = at + size
        store.read(key, start, [*buffers, scratch.data[filled:]])
        return scratch
