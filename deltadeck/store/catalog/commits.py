"""Turns a trainer's commits into their stored form, which repeats little of the one before."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from deltadeck.store.backends.interface import Store
from deltadeck.store.format import index, keys, nodes, records
from deltadeck.store.format.index import Index, Schema, Tree
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Commit, Shard

_INLINE_BYTES = 2048
"""A schema or tree of up to this size is not worth a request of its own."""


class _Encoded(NamedTuple):
    place: tuple[bytes, Point, int]
    """The stamp of the timeline's claim, the checkpoint and the rank."""
    shards: list[Shard]
    inline: Index
    """The index before its schema and trees were stored apart."""
    stored: Index


class CommitEncoder:
    """Remembers one rank's last commit. A new one loses nothing: it only writes more, once."""

    def __init__(self) -> None:
        self._last: _Encoded | None = None
        self._pending: _Encoded | None = None

    def follows(self, stamp: bytes, point: Point, rank: int) -> bool:
        """Whether it has the commit just before this one."""
        previous = stamp, Point(point.timeline, point.seq - 1), rank
        return self._last is not None and self._last.place == previous

    def encode(
        self, store: Store, stamp: bytes, point: Point, rank: int, commit: Commit
    ) -> tuple[Index, int]:
        """Store the schema and trees that are new. Returns the index, and the bytes stored."""
        last = self._last if self.follows(stamp, point, rank) else None
        new, size = index.from_commit(commit, point, last.shards if last else ()), 0

        def share[Record: msgspec.Struct](record: Record) -> Record | str:
            nonlocal size
            content = msgspec.msgpack.encode(record)
            if len(content) <= _INLINE_BYTES:
                return record
            key = keys.schema(point, content)
            if not (rank and store.exists(key)):
                size += records.save(store, key, record)
            return key

        def tree(name: str, value: Tree | str) -> Tree | str:
            # A tree that has just changed will most likely change again, so it stays inline.
            if name == nodes.RNG or not isinstance(value, Tree):
                return value
            if not (last and name in last.inline.trees):
                return share(value)
            if last.inline.trees[name] != value:
                return value
            return key if isinstance(key := last.stored.trees[name], str) else share(value)

        assert isinstance(new.schema, Schema)
        same = last and last.inline.schema == new.schema
        schema = last.stored.schema if last and same else share(new.schema)
        result = replace(new, schema=schema, trees={n: tree(n, t) for n, t in new.trees.items()})
        self._pending = _Encoded((stamp, point, rank), commit.state.shards, new, result)
        return result, size

    def settle(self, stored_as_encoded: bool) -> None:
        """Build the next commit on the one just encoded, or else on none."""
        self._last = self._pending if stored_as_encoded else None
