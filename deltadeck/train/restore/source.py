"""A chosen checkpoint, as one rank of a possibly different world sees it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.manifest import Manifest
from deltadeck.store.catalog.tables import StoredTable, Tables
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.index import join_trees
from deltadeck.store.format.nodes import Node
from deltadeck.store.format.records import Checkpoint, Shard
from deltadeck.train.restore.combine import combine


class Choice(NamedTuple):
    checkpoint: Checkpoint
    manifest: Manifest
    version: int
    """Of the ledger that it was planned under."""

    @classmethod
    def of(cls, catalog: Catalog, step: int | str | None) -> "Choice":
        checkpoint = catalog.find(step)
        manifest = catalog.manifest(checkpoint.point)
        _ = manifest.layout  # Read here, so that it is broadcast and no other rank has to.
        return cls(checkpoint, manifest, catalog.version)


class Source:
    def __init__(self, choice: Choice, rank: int | None, store: Store | None = None) -> None:
        """With no `rank`, only what all ranks agree on can be had."""
        self.step, self.point, self.rank = choice.checkpoint.step, choice.checkpoint.point, rank
        self._manifest = choice.manifest
        if store:
            self._manifest.use(store)
        self.tables = Tables(self._manifest)
        self.ranks = choice.checkpoint.ranks
        """How many ranks saved it."""

    def has(self, name: str) -> bool:
        """Whether any rank saved a tree of this name."""
        return name in self._manifest.layout.trees

    def names(self) -> list[str]:
        rank = self.rank
        return list(self._manifest.layout.trees) if rank is None else self._manifest.names(rank)

    def tree_of(self, rank: int, name: str) -> Node:
        """One rank's own tree of this name, or None if there is no such rank or name."""
        data = self._manifest.tree(rank, name) if rank < self.ranks else None
        return _decode(name, data) if data else None

    def tree(self, name: str) -> Node:
        """The tree of this name, with the sharded tensors of all ranks."""

        def combined(trees: Iterable[bytes | None]) -> Node:
            distinct = [_decode(name, data) for data in dict.fromkeys(trees) if data]
            return combine(distinct, self.rank is not None, (name,))

        known = self._manifest.layout.trees[name]
        if self.rank is not None:
            return combined([self._manifest.tree(self.rank, name), *known.trees])
        if known.trees and not known.complete:
            combined(known.trees)  # This nearly always raises, which spares reading every rank's.
        return combined(self._manifest.trees(name))

    def describe(self, table: str) -> StoredTable:
        return self.tables.describe(table, self.rank)

    def shards(self, table: str, within: Sequence[Box] | None = None) -> list[Shard]:
        """A table's stored shards. With `within`, only the indexes that meet those are read."""
        return self.tables.shards(table, self.rank, within)


def _decode(name: str, data: bytes) -> Node:
    return nodes.decode(join_trees({name: data})).get(name)
