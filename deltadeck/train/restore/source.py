"""A chosen checkpoint, as one rank of a possibly different world sees it."""

from typing import NamedTuple

from deltadeck.errors import ConfigError
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Node
from deltadeck.store.format.records import Checkpoint, Manifest, Shard
from deltadeck.train.restore.combine import combine


def check_step(step: int | None) -> int | None:
    if step is not None and (isinstance(step, bool) or not hasattr(step, "__index__") or step < 0):
        raise ConfigError(f"step is {step!r}; give a whole number, or None for the newest")
    return None if step is None else int(step)


class Choice(NamedTuple):
    checkpoint: Checkpoint
    manifest: Manifest
    version: int
    """Of the ledger that it was planned under."""

    @classmethod
    def of(cls, catalog: Catalog, step: int | None) -> "Choice":
        checkpoint = catalog.find(step)
        return cls(checkpoint, catalog.manifest(checkpoint.point), catalog.version)


class Source:
    def __init__(self, choice: Choice, rank: int | None) -> None:
        """With no `rank`, only what all ranks agree on can be had."""
        self.step, self.rank = choice.checkpoint.step, rank
        self.tables = Tables(choice.manifest)
        self.trees = [nodes.decode(state.tree) for state in choice.manifest.ranks]
        self._shards: dict[str, list[Shard]] = {}

    def names(self) -> list[str]:
        own = self.trees if self.rank is None else [self.trees[self.rank]]
        return list({name: None for trees in own for name in trees})

    def tree(self, name: str) -> Node:
        own = [] if self.rank is None else [self.trees[self.rank]]
        found = [trees[name] for trees in own + self.trees if name in trees]
        distinct = {nodes.encode({name: node}): node for node in found}
        return combine(list(distinct.values()), self.rank is not None, (name,))

    def shards(self, table: str) -> list[Shard]:
        if table not in self._shards:
            self._shards[table] = self.tables.shards(table, self.rank)
        return self._shards[table]
