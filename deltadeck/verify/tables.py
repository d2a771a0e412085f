"""Reads stored tables and proves them: whole into memory, or a range at a time.

Whatever hands rows to a user reads them through here.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from more_itertools import consume
from numpy.typing import NDArray

from deltadeck.errors import StateError
from deltadeck.fingerprint.cpu import CpuEngine
from deltadeck.fingerprint.hash import MASK
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.geometry import DTYPES, Box, whole_box
from deltadeck.store.format.records import Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink, Matrix
from deltadeck.store.io.windows import windows
from deltadeck.verify import digests, id_order
from deltadeck.verify.shards import Target, load_shards

Advance = Callable[[int], object] | None


class Region(NamedTuple):
    """A box of a table, and the stored shards that fill it."""

    shards: Sequence[Shard]
    box: Box


def box_of(shards: Sequence[Shard]) -> Box:
    """The whole table that these shards belong to."""
    return whole_box(shards[0].shape, DTYPES[shards[0].dtype].size)


def content_of(shards: Sequence[Shard]) -> Hashable:
    """A key that two tables share if they were one tensor when they were saved."""
    parts = ((s.copy_of[1] if s.copy_of else s.name, s.box, s.digest) for s in shards)
    return shards[0].dtype, shards[0].shape, frozenset(parts)


def read_tables(
    store: Store,
    tables: Sequence[tuple[Sequence[Shard], Matrix]],
    advance: Advance = None,
    threads: int | None = None,
) -> None:
    """Fill each matrix with the whole table of its shards, and prove it."""
    targets = []
    for shards, matrix in tables:
        if _whole(shards).box.size:
            address, stride = matrix.__array_interface__["data"][0], matrix.strides[0]
            for shard in shards:
                corner = address + shard.box.row * stride + shard.box.column
                targets.append(Target(shard, corner, stride))
    threads = threads or min(len(os.sched_getaffinity(0)), 8)
    raise_if_any(store, load_shards(store, targets, advance, threads).wrong)


def raise_if_any(store: Store, wrong: Sequence[Shard]) -> None:
    """Say what is damaged in shards that, as they were read, did not have their digests."""
    for shard in wrong:
        verify_shards(store, [shard])  # This names the damaged object.
        raise digests.mismatch(store, shard.name)


def proved_ranges(
    store: Store, tables: Mapping[str, Sequence[Shard]], advance: Advance = None
) -> Iterator[tuple[str, Box, Matrix]]:
    """Each range of whole tables in order, as `proved_regions` gives them. Id maps come sorted."""
    by_name = {shards[0].name: shards for shards in tables.values()}
    for prefix, run in groupby(tables, lambda key: id_order.map_prefix(tables[key][0].name)):
        keys = list(run)
        regions = [_whole(tables[key]) for key in keys]
        if prefix is None:
            for number, box, matrix in proved_regions(store, regions, advance):
                yield keys[number], box, matrix
            continue
        if not by_name.keys() >= {prefix + id_order.IDS, prefix + id_order.ROWS}:
            raise StateError(f"the tensors {prefix}_mch_* mean something only together; take all")
        order = id_map_order(store, by_name[prefix + id_order.IDS], by_name[prefix + id_order.ROWS])
        for key, (shards, box) in zip(keys, regions, strict=True):
            matrix = read_whole(store, shards, advance)[order]
            for part in map(box.range, range(box.ranges)):
                yield key, part, matrix[part.row : part.row + part.rows]


def id_map_order(store: Store, ids: Sequence[Shard], rows: Sequence[Shard]) -> NDArray[np.int64]:
    """The indices that sort the columns of an id map, given the shards of its ids and its rows."""
    columns = (read_whole(store, own).view(np.int64).reshape(-1) for own in (ids, rows))
    return id_order.sorting(next(columns), next(columns), ids)


def read_whole(store: Store, shards: Sequence[Shard], advance: Advance = None) -> Matrix:
    box = box_of(shards)
    matrix = np.empty((box.rows, box.width), np.uint8)
    read_tables(store, [(shards, matrix)], advance)
    return matrix


def proved_regions(
    store: Store, regions: Sequence[Region], advance: Advance = None
) -> Iterator[tuple[int, Box, Matrix]]:
    """Each range, with its region's number. Each region must hold its shards whole.

    A matrix is valid until the next is asked for. Trust none before the iteration has ended.
    """
    engine, totals = CpuEngine(), Counter[tuple[int, Box]]()
    for number, box, matrix in _ranges(store, regions, advance):
        # Shard by shard, since digests do not add up across every cut of a row.
        for shard in regions[number].shards:
            if (part := shard.box.overlap(box)).size:
                totals[number, shard.box] += digests.of(matrix, part, box, engine)
        yield number, box, matrix
    for number, region in enumerate(regions):
        for shard in region.shards:
            if totals[number, shard.box] & MASK != shard.digest:
                raise digests.mismatch(store, shard.name)


def verify_shards(store: Store, shards: Sequence[Shard], advance: Advance = None) -> None:
    consume(proved_regions(store, [Region([shard], shard.box) for shard in shards], advance))


def stored_digests(store: Store, regions: Sequence[Region]) -> list[int]:
    """The digest of what the store holds in each region. Only checksums are checked."""
    engine, totals = CpuEngine(), [0] * len(regions)
    for number, box, matrix in _ranges(store, regions, None):
        totals[number] = (totals[number] + digests.of(matrix, box, box, engine)) & MASK
    return totals


def _whole(shards: Sequence[Shard]) -> Region:
    box = box_of(shards)
    if sum(shard.box.size for shard in shards) != box.size:
        raise StateError(f"the checkpoint holds only some rows of {shards[0].name}")
    return Region(shards, box)


def _ranges(
    store: Store, regions: Sequence[Region], advance: Advance
) -> Iterator[tuple[int, Box, Matrix]]:
    ranges = (
        (number, region.box.range(index))
        for number, region in enumerate(regions)
        for index in range(region.box.ranges)
    )
    for window in windows(ranges, lambda item: item[1]):
        requests = [
            request
            for (number, box), matrix in window
            for request in reader.requests_for(regions[number].shards, ArraySink(matrix, box))
        ]
        reader.read(store, requests, advance)
        for (number, box), matrix in window:
            yield number, box, matrix
