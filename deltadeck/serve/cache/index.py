"""Hash indexes from raw ids to rows, which follow the tensors that hold those ids."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deltadeck.mirror.version import Ids, LocalTable, RowPatch, Version, take
from deltadeck.serve.cache import key_kernels
from deltadeck.serve.cache.memory import address
from deltadeck.serve.cache.sets import MAX_ROWS

Allocate = Callable[[int], NDArray[np.uint8]]
_BUCKET_BYTES = 64 + 4 * key_kernels.SLOTS
_USUAL_KEYS, _MOST_KEYS = 2.25, 3.25
"""An index is made for this many keys in a bucket, and made anew when it has that many."""
_BUILD_ROWS = 1 << 20
_NO_INDEX = np.zeros(3, np.int64)


class KeySource(NamedTuple):
    """The tensors that give a table's rows their raw ids."""

    keys: str
    rows: str | None = None
    """The tensor that holds each key's row. With None, a key's position is its row."""
    free: int | None = None
    """The key that marks an unused place."""

    @property
    def names(self) -> list[str]:
        return [self.keys, self.rows] if self.rows else [self.keys]


class Index:
    def __init__(self, keys: int, allocate: Allocate) -> None:
        self.memory = allocate(self.bytes_for(keys))
        self.size = len(self.memory) // _BUCKET_BYTES

    @staticmethod
    def bytes_for(keys: int) -> int:
        return (int(keys / _USUAL_KEYS) + 1) * _BUCKET_BYTES

    @classmethod
    def of_positions(cls, keys: Ids, allocate: Allocate) -> "Index":
        index = cls(len(keys), allocate)
        index.toggle(keys, np.arange(len(keys)))
        return index

    def fields(self) -> Ids:
        start = address(self.memory)
        return np.array([start, self.size, start + 64 * self.size], np.int64)

    def toggle(self, keys: Ids, rows: Ids, sign: int = 1, base: "Index | None" = None) -> None:
        key_kernels.toggle(self.fields(), base.fields() if base else _NO_INDEX, keys, rows, sign)

    def apply(self, changes: "Index") -> None:
        key_kernels.apply(self.fields(), changes.fields())


class KeyIndex(NamedTuple):
    """One table's index, and the tensors that it was made from."""

    source: KeySource
    tensors: list[LocalTable]
    main: Index
    changes: Index | None = None
    """The entries that `main` may still lack."""

    def settled(self) -> "KeyIndex":
        """Write the changes to the index. No lookup of an earlier version may be running."""
        if self.changes:
            self.main.apply(self.changes)
        return self._replace(changes=None)


def follow(
    held: KeyIndex | None, source: KeySource, version: Version, lasting: Allocate, brief: Allocate
) -> KeyIndex:
    """The index for a version whose patches are not yet settled. The held one is not written to."""
    tensors = [version.tables[name] for name in source.names]
    patches = [version.patches.get(name) for name in source.names]
    count, identities = len(tensors[0].matrix), [tensor.identity for tensor in tensors]
    if held and (held.source, [t.identity for t in held.tensors]) == (source, identities):
        had = len(held.tensors[0].matrix)
        changed = [np.arange(min(had, count), max(had, count)), *(p.ids for p in patches if p)]
        places = np.unique(np.concatenate(changed))
        if not len(places):
            return KeyIndex(source, tensors, held.main)
        if count <= held.main.size * _MOST_KEYS and len(places) <= count // 4:
            changes = Index(2 * len(places), brief)
            old = _pairs(source, held.tensors, [None] * len(tensors), places[places < had])
            changes.toggle(*old, -1, held.main)
            changes.toggle(*_pairs(source, tensors, patches, places[places < count]), 1, held.main)
            return KeyIndex(source, tensors, held.main, changes)
    index = Index(count, lasting)
    for start in range(0, count, _BUILD_ROWS):
        places = np.arange(start, min(start + _BUILD_ROWS, count))
        index.toggle(*_pairs(source, tensors, patches, places))
    return KeyIndex(source, tensors, index)


def _pairs(
    source: KeySource, tensors: list[LocalTable], patches: list[RowPatch | None], places: Ids
) -> tuple[Ids, Ids]:
    """The keys at these places, and their rows, without those that are unused."""
    keys, *mapped = (_read(*pair, places) for pair in zip(tensors, patches, strict=True))
    rows = mapped[0] if mapped else places
    used = (rows >= 0) & (rows < MAX_ROWS)
    if source.free is not None:
        used &= keys != source.free
    return keys[used], rows[used]


def _read(tensor: LocalTable, patch: RowPatch | None, places: Ids) -> Ids:
    """The integers at some places. These are in order, and skip none that the patch holds."""
    values = take(tensor.matrix, places)
    if patch and len(places):
        ids, rows = patch.between(places[0], places[-1] + 1)
        RowPatch(places.searchsorted(ids), rows).lay_on(values)
    return values.view(tensor.array_dtype).reshape(-1).astype(np.int64)
