"""A manifest says what one checkpoint consists of. Each rank's part is read when it is needed."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import overload

import msgspec

from deltadeck.store.backends.interface import Store
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.indexes import Chain, IndexReader, in_parallel, record_threads
from deltadeck.store.catalog.layout import Layout, layout_of
from deltadeck.store.format import index, layers
from deltadeck.store.format.index import Index
from deltadeck.store.format.records import Checkpoint, RankState, Shard

_KEPT_INDEXES = 16
"""The last indexes of this many ranks are kept, to spare reading them again."""


class PerRank[Item](Sequence[Item]):
    """An item for each rank, made when it is first asked for."""

    def __init__(self, count: int, make: Callable[[int], Item], threads: int) -> None:
        self._count, self._make, self._threads = count, make, threads
        self._made: dict[int, Item] = {}

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, rank: int) -> Item: ...
    @overload
    def __getitem__(self, rank: slice) -> list[Item]: ...
    def __getitem__(self, rank: int | slice) -> Item | list[Item]:
        chosen = range(self._count)[rank]
        if isinstance(chosen, range):
            self.prefetch(chosen)
            return [self._made[number] for number in chosen]
        if chosen not in self._made:
            self._made[chosen] = self._make(chosen)
        return self._made[chosen]

    def __iter__(self) -> Iterator[Item]:
        return iter(self[:])

    def prefetch(self, ranks: Iterable[int]) -> None:
        if len(absent := set(ranks).difference(self._made)) > 1:
            list(in_parallel(self._threads, self.__getitem__, absent))
        elif absent:
            self[absent.pop()]


class Manifest:
    """Pickled, as for a broadcast, it carries its layout and no rank's index."""

    def __init__(
        self, store: Store, checkpoint: Checkpoint, earlier: "Manifest | None" = None
    ) -> None:
        """What `earlier` has read of the same chain is not read again."""
        self.checkpoint, self._uri = checkpoint, store.uri
        self.reader = earlier.reader if earlier else IndexReader(store)
        self._chains: dict[int, Chain] = earlier._chains if earlier else {}
        self._last: dict[int, tuple[str, Index]] = {}

    def __getstate__(self) -> tuple[str, Checkpoint, bytes]:
        return self._uri, self.checkpoint, zlib.compress(msgspec.msgpack.encode(self.layout), 3)

    def __setstate__(self, state: tuple[str, Checkpoint, bytes]) -> None:
        self._uri, self.checkpoint, layout = state
        self._chains, self._last = {}, {}
        self.layout = msgspec.msgpack.decode(zlib.decompress(layout), type=Layout)

    def use(self, store: Store) -> None:
        """Have a manifest that came from another rank read through a store that is open already."""
        vars(self).setdefault("reader", IndexReader(store))

    @cached_property
    def reader(self) -> IndexReader:
        return IndexReader(open_store(self._uri))

    @cached_property
    def layout(self) -> Layout:
        """Making it reads one index of every rank."""
        ranks, threads = range(self.checkpoint.ranks), record_threads(self.reader.store)
        return layout_of(self.reader, in_parallel(threads, self._last_index, ranks))

    @cached_property
    def ranks(self) -> PerRank[RankState]:
        """Each rank's state. A shard that is a copy has neither chunks nor a digest here."""
        return PerRank(self.checkpoint.ranks, self._state, self.reader.store.readers)

    def trees(self, name: str) -> list[bytes]:
        """Every different tree of this name. It reads an index of each rank, if they are many."""
        variants = self.layout.trees[name]
        if variants.complete:
            return variants.trees
        ranks, threads = range(self.checkpoint.ranks), record_threads(self.reader.store)
        found = in_parallel(threads, lambda rank: self.tree(rank, name), ranks)
        return list(dict.fromkeys(filter(None, found)))

    def names(self, rank: int) -> list[str]:
        """The names of the trees that a rank saved."""
        return list(self._last_index(rank).trees)

    def tree(self, rank: int, name: str) -> bytes | None:
        tree = self._last_index(rank).trees.get(name)
        return self.reader.tree(tree) if tree else None

    def stored_shards(self) -> Iterator[Shard]:
        """Each shard that has rows of its own."""
        return (shard for state in self.ranks for shard in state.shards if not shard.copy_of)

    def objects(self) -> set[str]:
        """The data objects that hold its rows."""
        return layers.objects_in(self.stored_shards())

    def _last_index(self, rank: int) -> Index:
        return self._last_link(rank)[1]

    def _last_link(self, rank: int) -> tuple[str, Index]:
        checkpoint = self.checkpoint
        link = self._last.get(rank) or self.reader.link(checkpoint, rank, checkpoint.point.seq)
        if len(self._last) < _KEPT_INDEXES:
            self._last[rank] = link
        return link

    def _state(self, rank: int) -> RankState:
        # Taken out meanwhile, since another manifest may share it.
        chain = self._chains.pop(rank, None) or Chain(self.reader, rank)
        shards, last = chain.at(self.checkpoint, self._last_link(rank))
        self._chains[rank] = chain
        trees = {name: self.reader.tree(tree) for name, tree in last.trees.items()}
        return RankState(index.join_trees(trees), shards, index.rows_written(last))
