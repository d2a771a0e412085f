"""Reads a rank's indexes, and lays them on each other to give its state at a checkpoint."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from more_itertools import chunked

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import format1, index, keys, layers, records
from deltadeck.store.format.index import Index, Resolved, Schema, Tree
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint

_SHARED_RECORDS = 64


def in_parallel[Item, Result](
    threads: int, action: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """The results in order. Only a few for each thread are held at a time."""
    with ThreadPoolExecutor(threads, "deltadeck-catalog") as pool:
        for batch in chunked(items, 4 * threads):
            yield from pool.map(action, batch) if len(batch) > 1 else map(action, batch)


def record_threads(store: Store) -> int:
    """How many records to ask for at once. They are small, so only the latency counts."""
    return 4 * store.readers


def commit_key(point: Point, rank: int, version: int) -> str:
    return (format1.commit_key if version == format1.VERSION else keys.commit)(point, rank)


def read_commit(store: Store, point: Point, rank: int, version: int) -> tuple[Index, int]:
    """A rank's commit, in a timeline of this format version, and its stored size."""
    key = commit_key(point, rank, version)
    data = store.get(key, records.MAX_RECORD_BYTES)
    if version == format1.VERSION:
        return format1.commit(store.uri, key, data, point), len(data)
    return records.decode(store.uri, key, data, Index), len(data)


class IndexReader:
    """Reads one store's indexes, and remembers the schemas and trees that ranks share."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._shared: dict[tuple[str, type], object] = {}

    def link(self, checkpoint: Checkpoint, rank: int, seq: int) -> tuple[str, Index]:
        """One index of a checkpoint's chain, with its name. The base is at `first - 1`."""
        if seq >= checkpoint.first:
            point, version = Point(checkpoint.point.timeline, seq), checkpoint.format
            return commit_key(point, rank, version), read_commit(self.store, point, rank, version)[
                0
            ]
        base = checkpoint.base or ""
        if format1.is_manifest(base):
            return base, format1.base_index(self.store, base, rank)
        if not keys.INDEX.fullmatch(key := keys.index(base, rank)):
            raise Damaged(f"{self.store.uri} gives step {checkpoint.step} an impossible index")
        return key, records.fetch(self.store, key, Index)

    def schema(self, of: Index) -> Schema:
        return self._follow(of.schema, Schema)

    def tree(self, tree: Tree | str) -> bytes:
        return self._follow(tree, Tree).data

    def _follow[Record: msgspec.Struct](self, record: Record | str, kind: type[Record]) -> Record:
        if not isinstance(record, str):
            return record
        found = self._shared.get((record, kind))
        if not isinstance(found, kind):
            if not keys.SCHEMA.fullmatch(record):
                raise Damaged(f"an index of {self.store.uri} names an impossible schema")
            if len(self._shared) >= _SHARED_RECORDS:
                self._shared = {}
            found = self._shared[record, kind] = records.fetch(self.store, record, kind)
        return found


class Chain:
    """One rank's state. From a checkpoint to a later one, it reads only the commits between."""

    def __init__(self, reader: IndexReader, rank: int) -> None:
        self._reader, self._rank = reader, rank
        self._at: Checkpoint | None = None
        self._state: Resolved | None = None
        self._records: set[str] = set()

    def at(self, checkpoint: Checkpoint, last: tuple[str, Index] | None = None) -> Resolved:
        """The state at a checkpoint. `last` is its last index, if the caller has read that."""
        reader, at, end = self._reader, self._at, checkpoint.point.seq
        self._at = None  # After a failure, the next call starts over.
        if at and _origin(at) == _origin(checkpoint) and at.point <= checkpoint.point:
            start = at.point.seq + 1
        else:
            start, self._state, self._records = (
                checkpoint.first - bool(checkpoint.base),
                None,
                set(),
            )
        read = partial(reader.link, checkpoint, self._rank)
        for key, link in in_parallel(
            reader.store.readers,
            lambda seq: last if last and seq == end else read(seq),
            range(start, end + 1),
        ):
            source = f"{reader.store.uri}/{key}"
            self._state = index.resolve(self._state, link, reader.schema(link), source)
            self._records.update((key, *link.references()))
        if self._state is None:
            raise Damaged(f"{reader.store.uri} gives step {checkpoint.step} no index")
        self._at = checkpoint
        return self._state

    def objects(self, checkpoint: Checkpoint) -> set[str]:
        """The name of everything that this rank's state at a checkpoint is read from."""
        return layers.objects_in(self.at(checkpoint).shards) | self._records


def _origin(checkpoint: Checkpoint) -> tuple[object, ...]:
    return checkpoint.point.timeline, checkpoint.base, checkpoint.first
