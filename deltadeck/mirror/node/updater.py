"""Brings a rank's copy from one commit to the next, and folds its deltas when they are many."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from more_itertools import split_when
from msgspec.structs import replace

from deltadeck.errors import StoreError
from deltadeck.log import log
from deltadeck.mirror.node import contents, folding
from deltadeck.mirror.node.contents import Contents, Held
from deltadeck.mirror.node.copy import Extents, NodeCopy, extents_of
from deltadeck.store.backends.interface import Full, Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Shard
from deltadeck.units import format_size

_CATCH_UP_SECONDS = 60.0
"""How long to wait after catching up was in vain. It reads the catalog, and perhaps many rows."""
_LOCK_SECONDS = 3600.0
_FETCH_BYTES = 8 << 20

_Pair = tuple[Held | None, Held | None]
"""A shard as the copy has it, and as it is to become."""


class _Overtaken(Exception):
    """A restore has replaced the record, so what was planned from the old one is void."""


class Updater:
    """One thread calls it, with each data object and each commit in turn."""

    def __init__(self, copy: NodeCopy, store: Store, rank: int) -> None:
        self.copy, self._store, self.rank = copy, store, rank
        self._arrived: Extents = {}
        """The chunks that were written since the last commit."""
        self._left_out: set[str] = set()
        self._trimmed, self._next_catch_up = False, 0.0

    def add_part(
        self,
        key: str,
        data: memoryview,
        chunks: Sequence[tuple[str, int, int]],
        intact: Callable[[], bool],
    ) -> None:
        """Write a data object, given each chunk's table, offset and size.

        `intact` says whether `data` still holds the object.
        """
        if not self._trimmed:
            self._trimmed = True
            self.copy.prepare()
            held = self._load()
            if (visible := [own.visible() for own in held]) != held:
                with suppress(_Overtaken):
                    self._publish(visible)
        wanted = {offset: size for table, offset, size in chunks if table not in self._left_out}
        if not intact():
            return
        with suppress(Full):  # The commit decides what to give up.
            for start, stop in _runs(wanted):
                self.copy.write(key, start, [data[start:stop]])
            if intact():
                self._arrived[key] = wanted

    def commit(self, point: Point, shards: Sequence[Shard]) -> None:
        """Lay a commit that is durable on the copy. What the copy lacks is read from the store."""
        self.copy.prepare()
        try:
            if not self._lay(point, shards) and time.monotonic() >= self._next_catch_up:
                self._next_catch_up = time.monotonic() + _CATCH_UP_SECONDS
                with_catalog(self._store, self._catch_up)
                if self._lay(point, shards):
                    self._next_catch_up = 0.0
        except _Overtaken:
            pass
        finally:
            self._arrived, self._trimmed = {}, False

    def fold(self, stop: Callable[[], bool]) -> None:
        """Fold the deltas if they are many. The next commit reads a damaged shard anew."""
        if folding.is_due(held := self._load()):
            with suppress(_Overtaken):
                if (folded := folding.fold(self.copy, held, stop)) is not None:
                    self._publish(folded)

    def _lay(self, point: Point, shards: Sequence[Shard]) -> bool:
        """Returns whether every shard that the copy has room for is now at this checkpoint."""
        by_shard, pairs = Contents(held := self._load()), []
        for shard in self._fitting(shards):
            old = by_shard.match(shard)
            pairs.append((old, contents.after_commit(old, shard, point)))
        return self._adopt(held, pairs)

    def _catch_up(self, catalog: Catalog) -> None:
        head, by_shard, pairs = catalog.find(), Contents(held := self._load()), list[_Pair]()
        if self.rank >= head.ranks:
            return
        for shard in self._fitting(catalog.manifest(head.point).ranks[self.rank].shards):
            old = by_shard.match(shard)
            if old and old.point >= head.point:
                pairs.append((old, old))
                continue
            start = old if old and catalog.in_lineage(old.point) else None
            pairs.append((old, Held(contents.guess(start, shard, head.point), head.point)))
        self._adopt(held, pairs)

    def _fitting(self, shards: Sequence[Shard]) -> list[Shard]:
        own = [shard for shard in shards if not shard.copy_of]
        kept = contents.fitting(own, capacity := self.copy.capacity())
        left_out = {shard.name for shard in own} - {shard.name for shard in kept}
        if left_out - self._left_out:
            log.warning(
                "%s has room for %s, so it keeps only %s of this rank's %s",
                self.copy.path.parent,
                format_size(capacity),
                *(format_size(sum(shard.box.size for shard in part)) for part in (kept, own)),
            )
        self._left_out = left_out
        return kept

    def _adopt(self, held: list[Held], pairs: list[_Pair]) -> bool:
        """Replace each old shard by its new one, if it has one and its chunks can be had."""
        present = extents_of(own.shard for own in held)
        for key, arrived in self._arrived.items():
            present[key] |= arrived

        def lacking(own: Held) -> list[Shard]:
            chunks = [c for c in own.shard.chunks if c.offset not in present[c.object]]
            return [replace(own.shard, chunks=chunks)] if chunks else []

        missing = extents_of(shard for _, new in pairs if new for shard in lacking(new))
        if missing and sum(sum(own.values()) for own in missing.values()) > self.copy.room():
            pairs = [(None if new else old, new and new.visible()) for old, new in pairs]
            staying = [own for old, new in pairs if (own := new or old)]
            self._publish([_only(own, present) for own in staying])
        with suppress(StoreError):
            for key, wanted in missing.items():
                self._fetch(key, wanted)
                present[key] |= wanted
        chosen = [new if new and not lacking(new) else old for old, new in pairs]
        self._publish([own for own in chosen if own])
        return all(new and own is new for own, (_, new) in zip(chosen, pairs, strict=True))

    def _fetch(self, key: str, wanted: dict[int, int]) -> None:
        for start, stop in _runs(wanted):
            if stop - start > self.copy.room():
                raise Full(f"{self.copy.path} has no room for {key}")
            for offset in range(start, stop, _FETCH_BYTES):
                data = memoryview(bytearray(min(_FETCH_BYTES, stop - offset)))
                self._store.read(key, offset, [data])
                self.copy.write(key, offset, [data])

    def _load(self) -> list[Held]:
        if self.copy.changed():  # A restore has removed all that it did not read.
            self._arrived = {}
        return self.copy.load()

    def _publish(self, held: list[Held]) -> None:
        with self.copy.locked(shared=False, seconds=_LOCK_SECONDS):
            if self.copy.changed():
                raise _Overtaken
            self.copy.publish(held)
        self._arrived = {}


def _only(held: Held, present: Extents) -> Held:
    chunks = [chunk for chunk in held.shard.chunks if chunk.offset in present[chunk.object]]
    return Held(replace(held.shard, chunks=chunks), held.point)


def _runs(extents: dict[int, int]) -> list[tuple[int, int]]:
    """The start and stop of each run of adjacent chunks."""
    runs = split_when(sorted(extents.items()), lambda a, b: a[0] + a[1] != b[0])
    return [(run[0][0], sum(run[-1])) for run in runs]
