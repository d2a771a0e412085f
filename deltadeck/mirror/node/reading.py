"""A restore's view of the node's copies: it reads what they hold, and fills its own with more."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from deltadeck.log import log
from deltadeck.mirror.node import contents
from deltadeck.mirror.node.contents import Contents, Held
from deltadeck.mirror.node.copy import TROUBLE, NodeCopy, Place, copies_of
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import layers
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Shard

_LOCK_SECONDS = 5.0


class Overlay:
    """Stands in for a store. It reads some objects from copies, and writes some others to one."""

    def __init__(
        self, store: Store, local: dict[str, NodeCopy], own: NodeCopy | None, wanted: set[str]
    ) -> None:
        self.uri, self.readers = store.uri, store.readers
        self._store, self.local, self._own = store, local, own
        self.copied = wanted - local.keys()
        """The objects of which all that was read so far has been written to the copy."""

    def map(self, key: str) -> memoryview | None:
        return None if key in self.copied else self.local.get(key, self._store).map(key)

    def read(self, key: str, offset: int, into: Sequence[memoryview]) -> None:
        self.local.get(key, self._store).read(key, offset, into)
        if self._own and key in self.copied:
            try:
                self._own.write(key, offset, into)
            except TROUBLE:
                self.copied.discard(key)

    def local_size(self, shard: Shard) -> int:
        """How many of a shard's stored bytes come from a copy."""
        return layers.stored_size(shard.box, (c for c in shard.chunks if c.object in self.local))


class CopyReader(ExitStack):
    """Holds the locks of a run's copies until it is left. With no `own` copy it only reads."""

    def __init__(self, place: Place, own: NodeCopy | None, store: Store, point: Point) -> None:
        super().__init__()
        self._store, self._point, self._own = store, point, None
        self._copies: list[tuple[NodeCopy, list[Held]]] = []
        self._kept: list[Held] = []
        self._fitting: set[tuple[str, Box]] = set()
        others = [copy for copy in copies_of(place, store.uri) if not own or copy.path != own.path]
        for copy in [own, *others] if own else others:
            try:
                if copy is own:
                    copy.prepare()
                self.enter_context(copy.locked(shared=True, seconds=_LOCK_SECONDS))
                self._copies.append((copy, copy.load()))
                self._own = self._own or (own if copy is own else None)
            except TROUBLE as error:
                log.warning("cannot use the copy in %s: %s", copy.path, error)

    def guesses(self, shards: Sequence[Shard]) -> tuple[dict[int, Shard], Overlay]:
        """By their numbers, the shards that the copies should give some of, and what reads them."""
        held = Contents(own for _, listed in self._copies for own in listed)
        has: list[tuple[NodeCopy, set[Chunk]]] = [
            (copy, {chunk for own in listed for chunk in own.shard.chunks})
            for copy, listed in self._copies
        ]
        found = {
            number: contents.guess(start, shard, self._point)
            for number, shard in enumerate(shards)
            if (start := held.match(shard))
        }
        wanted: dict[str, list[Chunk]] = {}
        for shard in found.values():
            for chunk in shard.chunks:
                wanted.setdefault(chunk.object, []).append(chunk)
        local = {
            key: copy
            for key, chunks in wanted.items()
            for copy, own in reversed(has)
            if own.issuperset(chunks)
        }
        found = {n: s for n, s in found.items() if any(c.object in local for c in s.chunks)}
        with suppress(*TROUBLE):
            fitting = contents.fitting(shards, self._own.capacity() if self._own else 0)
            self._fitting = {(shard.name, shard.box) for shard in fitting}
        return found, self._overlay(local, found.values())

    def filling(self, shards: Iterable[Shard]) -> Overlay:
        """What reads these stored shards from the store, and fills the copy as it does."""
        return self._overlay({}, shards)

    def keep(self, proved: Iterable[Shard], overlay: Overlay) -> None:
        """List these shards in the copy, beside those kept before, and drop all else from it."""
        if not (own := self._own):
            return
        present = overlay.copied | {key for key, copy in overlay.local.items() if copy is own}
        whole = (shard for shard in proved if present >= layers.objects_in([shard]))
        self._kept += [Held(shard, self._point) for shard in whole]
        try:
            own.publish(list(self._kept))
        except TROUBLE as error:
            log.warning("cannot keep the copy in %s: %s", own.path, error)

    def _overlay(self, local: dict[str, NodeCopy], shards: Iterable[Shard]) -> Overlay:
        kept = (shard for shard in shards if (shard.name, shard.box) in self._fitting)
        return Overlay(self._store, local, self._own, layers.objects_in(kept))
