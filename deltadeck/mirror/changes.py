"""Finds the rows that some stored chunks change in the local tables, in bounded memory."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from more_itertools import constrained_batches

from deltadeck.fingerprint.hash import MASK
from deltadeck.mirror import kernels
from deltadeck.mirror.journal import Journal
from deltadeck.mirror.version import Ids, LocalTable, RowPatch, take
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import layers
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import Index, Matrix, as_items
from deltadeck.store.io.windows import WINDOW_BYTES
from deltadeck.verify import digests
from deltadeck.verify.tables import Advance, box_of


class Guess(NamedTuple):
    """Rows that, laid over a local table, should make it the table of some stored shards."""

    table: LocalTable
    shards: list[Shard]
    expected: dict[Box, int]
    """What the rows must add to the digest of each of these boxes, which cover the table."""
    chunks: list[list[Chunk]]
    """The stored rows to lay on each shard."""
    local: Sequence[RowPatch] = ()
    """Rows that are at hand, which are laid in this order before the chunks."""

    def size(self) -> int:
        pairs = zip(self.shards, self.chunks, strict=True)
        return sum(layers.stored_size(shard.box, chunks) for shard, chunks in pairs)


class _Range:
    """A sink that collects what is written to one range of a table, and leaves the table alone."""

    def __init__(self, guess: Guess, box: Box) -> None:
        self.guess, self.box = guess, box
        self.requests: list[reader.Request] = []
        self._writes: list[tuple[Ids, slice, Matrix]] = []
        self._size = 0
        self._lock = threading.Lock()

    def size(self) -> int:
        """About how much memory it takes once its requests have been read."""
        return self._size + sum(layers.stored_size(box, chunks) for box, chunks, _ in self.requests)

    def place(self, rows: slice) -> None:
        return None

    def write(self, rows: Index, columns: slice, data: Matrix) -> None:
        ids = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        with self._lock:
            if self._size > self.box.size:  # A long run of deltas repeats its rows.
                folded = self.fold()
                self._writes, self._size = [(folded.ids, slice(0, self.box.width), folded.rows)], 0
            self._writes.append((ids + self.box.row, columns, data.copy()))
            self._size += data.size

    def fold(self) -> RowPatch:
        """Take out every row that was written, as it now is."""
        writes, self._writes = self._writes, []
        if len(writes) == 1 and writes[0][2].shape[1] == self.box.width:
            return RowPatch(writes[0][0], writes[0][2])
        ids = np.sort(np.concatenate([np.empty(0, np.int64), *(write[0] for write in writes)]))
        ids = ids[np.diff(ids, prepend=-1) > 0]
        rows = take(self.guess.table.matrix, ids)
        for written, columns, data in writes:
            as_items(rows[:, columns])[ids.searchsorted(written)] = as_items(data)
        return RowPatch(ids, rows)


def _ranges(guess: Guess) -> Iterator[_Range]:
    whole = box_of(guess.shards)
    touched: dict[int, dict[Box, list[Chunk]]] = defaultdict(lambda: defaultdict(list))
    for shard, chunks in zip(guess.shards, guess.chunks, strict=True):
        for chunk in (chunk for chunk in chunks if chunk.start < shard.box.rows):
            first = shard.box.row + chunk.start
            last = shard.box.row + min(chunk.stop, shard.box.rows) - 1
            for number in range(first // whole.range_rows, last // whole.range_rows + 1):
                touched[number][shard.box].append(chunk)
    for number in range(whole.ranges) if guess.local else sorted(touched):
        sink = _Range(guess, box := whole.range(number))
        sink.requests = [reader.Request(*source, sink) for source in touched[number].items()]
        for patch in guess.local:
            ids, rows = patch.between(box.row, box.row + box.rows)
            sink.write(ids - box.row, slice(0, box.width), rows)
        yield sink


def _read(store: Store, guesses: list[Guess], advance: Advance) -> Iterator[_Range]:
    ranges = (sink for guess in guesses for sink in _ranges(guess))
    for batch in constrained_batches(ranges, WINDOW_BYTES, None, _Range.size, strict=False):
        reader.read(store, [request for sink in batch for request in sink.requests], advance)
        yield from batch


def prove(
    store: Store, guesses: list[Guess], journal: Journal, undo: Journal | None, advance: Advance
) -> set[str]:
    """Journal the changed rows of each guess that gives the stored digests, and name its table.

    The rows that they replace go to `undo`.
    """
    proved = set()
    journals = [journal, undo] if undo else [journal]
    for each in journals:
        each.drop()
    for table, sinks in groupby(_read(store, guesses, advance), lambda sink: sink.guess.table):
        moved: dict[Box, int] = defaultdict(int)
        for sink in sinks:
            guess, (ids, new) = sink.guess, sink.fold()
            old = take(table.matrix, ids)
            differs = np.empty(len(ids), np.bool_)
            kernels.compare(old, new, differs)
            if not differs.all():
                ids, old, new = ids[differs], old[differs], new[differs]
            if len(ids):
                for each, rows in zip(journals, (new, old), strict=False):
                    each.add(ids, rows)
                for box in guess.expected:
                    moved[box] += digests.change(box, ids, old, new)
        if all(moved[box] & MASK == change for box, change in guess.expected.items()):
            proved.add(table.name)
        for each in journals:
            if table.name in proved:
                each.keep(table.name)
            else:
                each.drop()
    return proved
