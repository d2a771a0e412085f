"""A checkpoint's tables by name, whichever ranks stored them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from deltadeck.errors import Damaged, StateError
from deltadeck.store.format.geometry import DTYPES, Box, whole_box
from deltadeck.store.format.records import Manifest, Shard


@dataclass(frozen=True)
class StoredTable:
    """What is known of a table without reading any rank's index."""

    dtype: str
    shape: tuple[int, ...]
    boxes: list[Box]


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

    def held(self, name: str, within: Sequence[Box] | None = None) -> list[Shard]:
        """Every rank's shards of this name."""
        return _meeting([s for own in self._held.get(name, {}).values() for s in own], within)

    def describe(self, name: str, rank: int | None = 0) -> StoredTable:
        shards = self.shards(name, rank)
        return StoredTable(shards[0].dtype, shards[0].shape, [shard.box for shard in shards])

    def shards(
        self, name: str, rank: int | None = 0, within: Sequence[Box] | None = None
    ) -> list[Shard]:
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
            return _meeting(shards, within)
        if rank is None or rank not in held:
            raise StateError(
                f"{name} differs from rank to rank, so it fits only the ranks that saved it;"
                f' restore on those, or exclude "{name.partition(".")[0]}"'
            )
        return _meeting(held[rank], within)


def _meeting(shards: list[Shard], within: Sequence[Box] | None) -> list[Shard]:
    if within is None:
        return shards
    return [s for s in shards if any(s.box == b or s.box.overlap(b).size for b in within)]
