"""Finds the rows that some stored chunks change in the local tables, in bounded memory."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
from more_itertools import constrained_batches

from deltadeck.fingerprint.hash import MASK
from deltadeck.mirror import kernels
from deltadeck.mirror.disk import Journal
from deltadeck.mirror.version import Ids, Patch, Table, box_of, take
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import layers
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Chunk, Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import Index, Matrix, as_items
from deltadeck.store.io.windows import WINDOW_BYTES
from deltadeck.verify import digests


class Guess(NamedTuple):
    """Chunks that, laid over a table with the `old` shards, should give it the `new` ones."""

    table: Table
    old: list[Shard]
    new: list[Shard]
    chunks: list[list[Chunk]]
    """For each shard."""

    def size(self) -> int:
        return sum(layers.stored_size(s.box, c) for s, c in zip(self.new, self.chunks, strict=True))


class _Range:
    """A sink that collects what is written to one range of a table, and leaves the table alone."""

    def __init__(self, guess: Guess, box: Box) -> None:
        self.guess, self.box = guess, box
        self.requests: list[reader.Request] = []
        self._writes: list[tuple[Ids, slice, Matrix]] = []
        self._size = 0
        self._lock = threading.Lock()

    def stored_size(self) -> int:
        return sum(layers.stored_size(box, chunks) for box, chunks, _ in self.requests)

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

    def fold(self) -> Patch:
        """Take out every row that was written, as it now is."""
        writes, self._writes = self._writes, []
        if len(writes) == 1 and writes[0][2].shape[1] == self.box.width:
            return Patch(writes[0][0], writes[0][2])
        ids = np.sort(np.concatenate([np.empty(0, np.int64), *(write[0] for write in writes)]))
        ids = ids[np.diff(ids, prepend=-1) > 0]
        rows = take(self.guess.table.matrix, ids)
        for written, columns, data in writes:
            as_items(rows[:, columns])[ids.searchsorted(written)] = as_items(data)
        return Patch(ids, rows)


def _ranges(guess: Guess) -> Iterator[_Range]:
    whole = box_of(guess.new)
    touched: dict[int, dict[Box, list[Chunk]]] = defaultdict(lambda: defaultdict(list))
    for shard, chunks in zip(guess.new, guess.chunks, strict=True):
        for chunk in chunks:
            first, last = shard.box.row + chunk.start, shard.box.row + chunk.stop - 1
            for number in range(first // whole.range_rows, last // whole.range_rows + 1):
                touched[number][shard.box].append(chunk)
    for number in sorted(touched):
        sink = _Range(guess, whole.range(number))
        sink.requests = [reader.Request(*source, sink) for source in touched[number].items()]
        yield sink


def _read(store: Store, guesses: list[Guess], advance: Callable[[int], object]) -> Iterator[_Range]:
    ranges = (sink for guess in guesses for sink in _ranges(guess))
    for batch in constrained_batches(ranges, WINDOW_BYTES, None, _Range.stored_size, strict=False):
        reader.read(store, [request for sink in batch for request in sink.requests], advance)
        yield from batch


def prove(
    store: Store, guesses: list[Guess], journal: Journal, advance: Callable[[int], object]
) -> set[str]:
    """Journal the changed rows of each guess that gives the stored digests, and name those."""
    proved = set()
    journal.drop()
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
                journal.add(ids, new)
                for box, _, _ in sink.requests:
                    moved[box] += digests.change(box, ids, old, new)
        pairs = zip(guess.old, guess.new, strict=True)
        if all((was.digest + moved[now.box]) & MASK == now.digest for was, now in pairs):
            journal.keep(table.name)
            proved.add(table.name)
        else:
            journal.drop()
    return proved
