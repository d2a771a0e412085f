"""A checkpoint's tables by name, whichever ranks stored them."""

from collections import defaultdict

from msgspec.structs import replace

from deltadeck.errors import Damaged, StateError
from deltadeck.store.format.geometry import DTYPES, whole_box
from deltadeck.store.format.records import Manifest, Shard


class Tables:
    def __init__(self, manifest: Manifest) -> None:
        self._held: dict[str, dict[int, list[Shard]]] = defaultdict(dict)
        stored = {
            (rank, shard.name, shard.box): shard
            for rank, state in enumerate(manifest.ranks)
            for shard in state.shards
            if not shard.copy_of
        }
        for rank, state in enumerate(manifest.ranks):
            for shard in state.shards:
                if shard.copy_of:
                    original = stored.get((*shard.copy_of, shard.box))
                    if original is None:
                        raise Damaged(f"{shard.name} is a copy of a table that was not stored")
                    shard = replace(shard, chunks=original.chunks)
                self._held[shard.name].setdefault(rank, []).append(shard)

    def names(self) -> list[str]:
        return list(self._held)

    def __contains__(self, name: str) -> bool:
        return name in self._held

    def held(self, name: str) -> list[Shard]:
        """Every rank's shards of this name."""
        return [shard for own in self._held.get(name, {}).values() for shard in own]

    def shards(self, name: str, rank: int | None = 0) -> list[Shard]:
        """The shards that make up a table, with their chunks even if they are copies.

        Where ranks hold different tensors under one name, these are `rank`'s. With None, as after
        a change of world size, that is an error.
        """
        if name not in self._held:
            raise StateError(f"the checkpoint has no tensor {name}")
        held = self._held[name]
        distinct = {(s.dtype, s.shape, s.box, s.digest): s for s in self.held(name)}
        shards = list(distinct.values())
        first = shards[0]
        size = whole_box(first.shape, DTYPES[first.dtype].size).size
        if sum(s.box.size for s in shards) == size and all(
            (s.dtype, s.shape) == (first.dtype, first.shape) for s in shards
        ):
            return shards
        if rank is None or rank not in held:
            raise StateError(
                f"{name} differs from rank to rank, so it fits only the ranks that saved it;"
                f' restore on those, or exclude "{name.partition(".")[0]}"'
            )
        return held[rank]
