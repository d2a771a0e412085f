"""A checkpoint's tables by name, whichever ranks stored them."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from deltadeck.errors import Damaged, StateError
from deltadeck.store.catalog.layout import Place
from deltadeck.store.catalog.manifest import Manifest
from deltadeck.store.format import layers
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Shard


@dataclass(frozen=True)
class StoredTable:
    """What is known of a table without reading its chunks."""

    dtype: str
    shape: tuple[int, ...]
    _places: list[Place]

    @property
    def boxes(self) -> list[Box]:
        return [place.box for place in self._places]


class Tables:
    """With `within`, a method reads only the indexes of the ranks whose shards meet those boxes."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._tables = manifest, manifest.layout.tables
        self._chosen: dict[tuple[str, int | None], list[Place]] = {}
        self._by_name: dict[int, dict[str, list[Shard]]] = {}

    def names(self) -> list[str]:
        return list(self._tables)

    def __contains__(self, name: str) -> bool:
        return name in self._tables

    def held(self, name: str, within: Sequence[Box] | None = None) -> list[Shard]:
        """All the different shards that ranks hold under this name."""
        return self._read(name, self._tables.get(name, []), within)

    def describe(self, name: str, rank: int | None = 0) -> StoredTable:
        places = self._places(name, rank)
        return StoredTable(places[0].dtype, places[0].shape, places)

    def shards(
        self, name: str, rank: int | None = 0, within: Sequence[Box] | None = None
    ) -> list[Shard]:
        """The shards that make up a table, with their chunks even if they are copies.

        Where ranks hold different tensors under one name, these are `rank`'s. With None, as after
        a change of world size, that is an error.
        """
        return self._read(name, self._places(name, rank), within)

    def _places(self, name: str, rank: int | None) -> list[Place]:
        if (name, rank) not in self._chosen:
            self._chosen[name, rank] = self._choose(name, rank)
        return self._chosen[name, rank]

    def _choose(self, name: str, rank: int | None) -> list[Place]:
        if name not in self._tables:
            raise StateError(f"the checkpoint has no tensor {name}")
        places = self._tables[name]
        dtype, shape = places[0].dtype, places[0].shape
        if sum(place.box.size for place in places) == layers.whole_of(shape, dtype).size and all(
            place.dtype == dtype and place.shape == shape for place in places
        ):
            return places
        own = [] if rank is None else self._of_rank(rank).get(name, [])
        if rank is None or not own:
            raise StateError(
                f"{name} differs from rank to rank, so it fits only the ranks that saved it;"
                f' restore on those, or exclude "{name.partition(".")[0]}"'
            )
        return [Place(s.dtype, s.shape, s.box, *(s.copy_of or (rank, name))) for s in own]

    def _read(self, name: str, places: list[Place], within: Sequence[Box] | None) -> list[Shard]:
        if within is not None:
            places = _meeting(places, within)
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


def _meeting(places: list[Place], boxes: Sequence[Box]) -> list[Place]:
    low = min((box.row for box in boxes), default=0)
    high = max((box.row + box.rows for box in boxes), default=0)
    near = [p for p in places if p.box.row <= high and low <= p.box.row + p.box.rows]
    return [p for p in near if any(p.box == box or p.box.overlap(box).size for box in boxes)]
