"""Proving a checkpoint against its digests, with no model."""

from deltadeck.errors import Damaged, DeltaDeckError
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.manifest import Manifest
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format import layers, nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.index import join_trees
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.verify.tables import Advance, verify_shards


class Verifier:
    """Verifies checkpoints of one store, and reads no shard again that it has found whole."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._whole: set[tuple[Box, int, tuple[Chunk, ...]]] = set()

    def unverified(self, point: Point) -> list[Shard]:
        tables = Tables(self._catalog.manifest(point))
        shards = {_identity(shard): shard for name in tables.names() for shard in tables.held(name)}
        return [shard for identity, shard in shards.items() if identity not in self._whole]

    def unverified_size(self, point: Point) -> int:
        return sum(layers.stored_size(shard.box, shard.chunks) for shard in self.unverified(point))

    def verify(self, point: Point, advance: Advance = None) -> None:
        _check_trees(self._catalog.manifest(point))
        shards = self.unverified(point)
        verify_shards(self._catalog.store, shards, advance)
        self._whole.update(map(_identity, shards))


def _check_trees(manifest: Manifest) -> None:
    """The state beside the rows must decode, and name only tables that are there."""
    for name in manifest.layout.trees:
        for data in manifest.trees(name):
            for table, _ in nodes.tables_in(nodes.decode(join_trees({name: data})).get(name), ()):
                if table.name not in manifest.layout.tables:
                    raise Damaged(f"the checkpoint's state names {table.name}, which it lacks")


def _identity(shard: Shard) -> tuple[Box, int, tuple[Chunk, ...]]:
    return shard.box, shard.digest, tuple(shard.chunks)


def add_recovery_hint(store: Store, damage: Damaged) -> Damaged:
    """The same error, saying too which step is the newest that still restores."""
    try:
        catalog = Catalog(store)
        verifier = Verifier(catalog)
        points = [point for point in catalog.points() if catalog.in_lineage(point)]
        for point in reversed(points):
            try:
                verifier.verify(point)
            except Damaged:
                continue
            step = catalog.checkpoint(point).step
            return Damaged(f"{damage}; the newest step that still restores is {step}")
    except Damaged:
        pass
    except DeltaDeckError:
        return damage
    return Damaged(f"{damage}; no step still restores")
