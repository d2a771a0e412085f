"""A checkpoint's whole tables, a range at a time, proved against their digests as they pass."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from deltadeck.errors import StateError
from deltadeck.fingerprint.cpu import CpuEngine
from deltadeck.fingerprint.hash import MASK
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import DTYPES, Box, whole_box
from deltadeck.store.format.records import Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink, Matrix
from deltadeck.store.io.windows import windows
from deltadeck.verify.checkpoints import mismatch


class Summary(NamedTuple):
    """What an export or an import moved."""

    step: int
    names: list[str]
    tensors: int
    size: int


def visible(names: Iterable[str]) -> list[str]:
    return list(filter(nodes.is_users, names))


def box_of(shards: list[Shard]) -> Box:
    """The whole table that these shards belong to."""
    return whole_box(shards[0].shape, DTYPES[shards[0].dtype].size)


def proved_ranges(
    store: Store, tables: Mapping[str, list[Shard]]
) -> Iterator[tuple[str, Box, Matrix]]:
    """Each range in order, valid until the next. Trust none before the last has passed."""
    wholes = {name: box_of(shards) for name, shards in tables.items()}
    for name, shards in tables.items():
        if sum(shard.box.size for shard in shards) != wholes[name].size:
            raise StateError(f"the checkpoint holds only some rows of {name}")
    ranges = ((name, box.range(i)) for name, box in wholes.items() for i in range(box.ranges))
    engine, digests = CpuEngine(), Counter[tuple[str, Box]]()
    with byte_progress("exporting", sum(box.size for box in wholes.values())) as advance:
        for window in windows(ranges, lambda item: item[1]):
            requests = [
                request
                for (name, box), matrix in window
                for request in reader.requests_for(tables[name], ArraySink(matrix, box))
            ]
            reader.read(store, requests)
            for (name, box), matrix in window:
                # Shard by shard, since digests do not add up across every cut of a row.
                for shard in tables[name]:
                    if (part := shard.box.overlap(box)).size:
                        rows = matrix[part.row - box.row :, part.column :][: part.rows]
                        digests[name, shard.box] += engine.digest(rows[:, : part.width], part)
                yield name, box, matrix
                advance(box.size)
    for name, shards in tables.items():
        if any(digests[name, shard.box] & MASK != shard.digest for shard in shards):
            raise mismatch(store, name)
