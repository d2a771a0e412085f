"""The rows that an export writes, a range at a time, and the summary of what was moved."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Shard
from deltadeck.store.io.sinks import Matrix
from deltadeck.verify.tables import box_of, proved_ranges


class Summary(NamedTuple):
    """What an export or an import moved."""

    step: int
    names: list[str]
    tensors: int
    size: int


def visible(names: Iterable[str]) -> list[str]:
    """Return the names that the user gave, without those that a Checkpointer adds."""
    return list(filter(nodes.is_users, names))


def exported_ranges(
    store: Store, tables: Mapping[str, list[Shard]]
) -> Iterator[tuple[str, Box, Matrix]]:
    """Yield what `proved_ranges` yields, under a progress bar."""
    total = sum(box_of(shards).size for shards in tables.values())
    with byte_progress("exporting", total) as advance:
        for name, box, matrix in proved_ranges(store, tables):
            yield name, box, matrix
            advance(box.size)
