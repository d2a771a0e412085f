"""A chosen checkpoint, as one rank of a possibly different world sees it."""

from collections.abc import Sequence
from typing import NamedTuple

from deltadeck.errors import ConfigError
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.tables import StoredTable, Tables
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.nodes import Node
from deltadeck.store.format.records import Checkpoint, Manifest, Shard
from deltadeck.train.restore.combine import combine


def check_step(step: int | str | None) -> int | str | None:
    if step is None or isinstance(step, str):
        return step
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise ConfigError(f"step is {step!r}; give a whole number, a tag, or None for the newest")
    return int(step)


class Choice(NamedTuple):
    checkpoint: Checkpoint
    manifest: Manifest
    version: int
    """Of the ledger that it was planned under."""

    @classmethod
    def of(cls, catalog: Catalog, step: int | str | None) -> "Choice":
        checkpoint = catalog.find(step)
        return cls(checkpoint, catalog.manifest(checkpoint.point), catalog.version)


class Source:
    def __init__(self, choice: Choice, rank: int | None, store: Store | None = None) -> None:
        """With no `rank`, only what all ranks agree on can be had."""
        self.step, self.rank = choice.checkpoint.step, rank
        self.tables = Tables(choice.manifest)
        self.trees = [nodes.decode(state.tree) for state in choice.manifest.ranks]
        self.ranks = len(self.trees)
        """How many ranks saved it."""

    def has(self, name: str) -> bool:
        """Whether any rank saved a tree of this name."""
        return any(name in trees for trees in self.trees)

    def tree_of(self, rank: int, name: str) -> Node:
        """One rank's own tree of this name, or None if there is no such rank or name."""
        return self.trees[rank].get(name) if rank < self.ranks else None

    def names(self) -> list[str]:
        own = self.trees if self.rank is None else [self.trees[self.rank]]
        return list({name: None for trees in own for name in trees})

    def tree(self, name: str) -> Node:
        own = [] if self.rank is None else [self.trees[self.rank]]
        found = [trees[name] for trees in own + self.trees if name in trees]
        distinct = {nodes.encode({name: node}): node for node in found}
        return combine(list(distinct.values()), self.rank is not None, (name,))

    def describe(self, table: str) -> StoredTable:
        return self.tables.describe(table, self.rank)

    def shards(self, table: str, within: Sequence[Box] | None = None) -> list[Shard]:
        """A table's stored shards. With `within`, only the indexes that meet those are read."""
        return self.tables.shards(table, self.rank, within)
