"""A checkpoint's tables by name, whichever ranks stored them."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from deltadeck.errors import Damaged, StateError
from deltadeck.store.catalog.layout import Place, Placement
from deltadeck.store.catalog.manifest import Manifest
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Shard


@dataclass(frozen=True)
class StoredTable:
    """What is known of a table without reading its chunks."""

    dtype: str
    shape: tuple[int, ...]
    _placement: Placement

    @property
    def boxes(self) -> list[Box]:
        return [place.box for place in self._placement.places()]


class Tables:
    """With `within`, a method reads only the indexes of the ranks whose shards meet those boxes."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._tables = manifest, manifest.layout.tables
        self._by_name: dict[int, dict[str, list[Shard]]] = {}

    def names(self) -> list[str]:
        return list(self._tables)

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    def held(self, name: str, within: Sequence[Box] | None = None) -> list[Shard]:
        """All the different shards that ranks hold under this name."""
        return self._read(name, self._tables[name].places(within)) if name in self else []

    def describe(self, name: str, rank: int | None = 0) -> StoredTable:
        placement = self._choose(name, rank)
        return StoredTable(placement.dtype, placement.shape, placement)

    def shards(
        self, name: str, rank: int | None = 0, within: Sequence[Box] | None = None
    ) -> list[Shard]:
        """The shards that make up a table, with their chunks even if they are copies.

        Where ranks hold different tensors under one name, these are `rank`'s. With None, as after
        a change of world size, that is an error.
        """
        return self._read(name, self._choose(name, rank).places(within))

    def _choose(self, name: str, rank: int | None) -> Placement:
        if name not in self._tables:
            raise StateError(f"the checkpoint has no tensor {name}")
        if self._tables[name].whole:
            return self._tables[name]
        own = [] if rank is None else self._of_rank(rank).get(name, [])
        if rank is None or not own:
            raise StateError(
                f"{name} differs from rank to rank, so it fits only the ranks that saved it;"
                f' restore on those, or exclude "{name.partition(".")[0]}"'
            )
        places = [Place(s.dtype, s.shape, s.box, *(s.copy_of or (rank, name))) for s in own]
        return Placement.of(places)

    def _read(self, name: str, places: list[Place]) -> list[Shard]:
        if len(places) > 1:
            ranks = self._manifest.ranks
            ranks.prefetch(place.rank for place in places if place.rank < len(ranks))
        return [self._stored(name, place) for place in places]

    def _stored(self, name: str, place: Place) -> Shard:
        for shard in self._of_rank(place.rank).get(place.name, ()):
            if shard.box == place.box and not shard.copy_of:
                if (shard.name, shard.dtype, shard.shape) == (name, place.dtype, place.shape):
                    return shard
                origin = place.rank, place.name
                return replace(
                    shard, name=name, dtype=place.dtype, shape=place.shape, copy_of=origin
                )
        raise Damaged(f"{name} is a copy of a table that was not stored")

    def _of_rank(self, rank: int) -> dict[str, list[Shard]]:
        if rank not in self._by_name:
            ranks, found = self._manifest.ranks, dict[str, list[Shard]]()
            for shard in ranks[rank].shards if rank < len(ranks) else ():
                found.setdefault(shard.name, []).append(shard)
            self._by_name[rank] = found
        return self._by_name[rank]
