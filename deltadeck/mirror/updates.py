"""Gets from the checkpoint that is held to another, reading as little as it can.

Each way of getting there is a guess that the stored digests prove or refute: the rows that recent
updates replaced, the chunks written since, the ranges whose chunks differ, then the whole table.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate

from deltadeck.fingerprint.hash import MASK
from deltadeck.mirror import changes
from deltadeck.mirror.changes import Guess
from deltadeck.mirror.disk import Disk
from deltadeck.mirror.journal import Journal
from deltadeck.mirror.version import LocalTable, RowPatch, Undo, Version
from deltadeck.store.backends.interface import Missing
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import layers
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Checkpoint, Chunk, Shard
from deltadeck.verify import digests
from deltadeck.verify.tables import Advance, box_of, read_tables

_MOST_UNDOS = 4


@contextmanager
def next_version(
    catalog: Catalog,
    checkpoint: Checkpoint,
    wanted: dict[str, list[Shard]],
    held: Version | None,
    disk: Disk,
    advance: Advance = None,
    keep_undo: bool = False,
) -> Iterator[Version]:
    """Gives some tables of a checkpoint, on disk and proved. The held rows are not written to.

    The block accepts the version with `disk.remember`, or raises, which removes its files. With
    `keep_undo`, the rows that it replaces are kept, so that going back reads nothing.
    """
    with disk.errors(), ExitStack() as stack:
        journal = stack.enter_context(disk.journal())
        undo = stack.enter_context(disk.journal()) if keep_undo else None
        tables: dict[str, LocalTable] = {}
        if held:
            update = _Update(held, wanted, disk)
            update.read(catalog, checkpoint, journal, undo, advance)
            tables = update.finished()
        fresh = disk.new_tables({n: shards for n, shards in wanted.items() if n not in tables})
        read_tables(catalog.store, [(wanted[n], t.matrix) for n, t in fresh.items()], advance, 1)
        everything = {name: tables.get(name) or fresh[name] for name in wanted}
        version = Version(checkpoint, catalog.nonce(checkpoint.point), everything, wanted)
        version.patches, version.journal = journal.patches(tables), (journal.name, journal.entries)
        if held and undo:
            replaced = undo.patches(tables)
            version.undo = {name: _undos(held, name, replaced.get(name)) for name in tables}
        yield version


class _Update:
    """The held tables that can become the wanted ones by a change of some rows."""

    def __init__(self, held: Version, wanted: dict[str, list[Shard]], disk: Disk) -> None:
        self._held, self._wanted = held, wanted
        alike = {n: shards for n, shards in wanted.items() if _alike(held.shards.get(n), shards)}
        self._tables = disk.resized(held.tables, alike)
        expected = {name: self._expected(name) for name in alike}
        self._todo = {name: change for name, change in expected.items() if any(change.values())}

    def finished(self) -> dict[str, LocalTable]:
        return {name: table for name, table in self._tables.items() if name not in self._todo}

    def read(
        self,
        catalog: Catalog,
        checkpoint: Checkpoint,
        journal: Journal,
        undo: Journal | None,
        advance: Advance,
    ) -> None:
        """Try each guess in turn, and journal the rows of those that are proved."""

        def attempt(guesses: list[Guess]) -> None:
            for name in changes.prove(catalog.store, guesses, journal, undo, advance):
                del self._todo[name]

        attempt(list(self._undone()))
        since, target = self._held.checkpoint.point, checkpoint.point

        def newer(_: list[Shard], shard: Shard) -> list[Chunk]:
            return layers.chunks_since(shard, since)

        def committed(_: list[Shard], shard: Shard) -> list[Chunk]:
            return layers.visible(shard.box, written.get((shard.name, shard.box), []))

        if self._todo and since < target and catalog.in_lineage(since):
            # A merge may have folded the new chunks into larger ones, and not yet deleted them.
            if sum(guess.size() for guess in self._stored(newer)) > checkpoint.written:
                with suppress(Missing):
                    written = catalog.written_between(since, target)
                    rivals = zip(self._stored(committed), self._stored(newer), strict=True)
                    attempt([ours for ours, merged in rivals if ours.size() < merged.size()])
            attempt(self._stored(newer))
        attempt(self._stored(_differing_ranges))

    def _stored(self, choose: Callable[[list[Shard], Shard], list[Chunk]]) -> list[Guess]:
        """For each table that is left, a guess that reads the chosen chunks of changed shards."""
        guesses = []
        for name, expected in self._todo.items():
            old, new = self._held.shards[name], self._wanted[name]
            same = {(shard.box, shard.digest) for shard in old}
            chunks = [[] if (s.box, s.digest) in same else choose(old, s) for s in new]
            guesses.append(Guess(self._tables[name], new, expected, chunks))
        return guesses

    def _undone(self) -> Iterator[Guess]:
        """A guess for each table that is wanted as it was a few updates ago."""
        for name, expected in self._todo.items():
            undos, new = self._held.undo.get(name, []), self._wanted[name]
            with suppress(ValueError):
                depth = [undo.digests for undo in undos].index(_digests(new)) + 1
                patches = [undo.patch for undo in undos[:depth]]
                yield Guess(self._tables[name], new, expected, [[] for _ in new], patches)

    def _expected(self, name: str) -> dict[Box, int]:
        """What must be added to the digests of the resized table, box by box."""
        old, new = self._held.shards[name], self._wanted[name]
        before, after = _strips(old), _strips(new)
        if before is None or after is None:
            return {b.box: (b.digest - a.digest) & MASK for a, b in zip(old, new, strict=True)}
        had, has = box_of(old).rows, box_of(new).rows
        longer, sign = (self._tables[name], 1) if has > had else (self._held.tables[name], -1)
        expected = {}
        for columns, digest in after.items():
            tail = digests.of(longer.matrix, Box(min(had, has), abs(has - had), *columns))
            expected[Box(0, has, *columns)] = (digest - before[columns] - sign * tail) & MASK
        return expected


def _strips(shards: list[Shard]) -> dict[tuple[int, int], int] | None:
    """The digest of each column and width, or None if the table's rows are not all cut alike."""
    sums, rows = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
    for shard in shards:
        sums[shard.box.column, shard.box.width] += shard.digest
        rows[shard.box.column, shard.box.width] += shard.box.rows
    return sums if set(rows.values()) == {box_of(shards).rows} else None


def _alike(old: list[Shard] | None, new: list[Shard]) -> bool:
    """True if two tables differ only in their number of rows, and in which shards hold which."""
    if not old or (old[0].dtype, old[0].shape[1:]) != (new[0].dtype, new[0].shape[1:]):
        return False
    if old[0].shape == new[0].shape and [s.box for s in old] == [s.box for s in new]:
        return True
    before, after = _strips(old), _strips(new)
    sized = box_of(old).size and box_of(new).size
    return bool(sized and before and after and before.keys() == after.keys())


def _digests(shards: list[Shard]) -> list[int]:
    return [shard.digest for shard in shards]


def _differing_ranges(old: list[Shard], new: Shard) -> list[Chunk]:
    """All that lies in the ranges where the stacks differ: a rollback uncovers older rows."""
    before = next((shard.chunks for shard in old if shard.box == new.box), [])
    rows = new.box.range_rows
    differing = {chunk.start // rows for chunk in set(before) ^ set(new.chunks)}
    return [chunk for chunk in new.chunks if chunk.start // rows in differing]


def _undos(held: Version, name: str, replaced: RowPatch | None) -> list[Undo]:
    """A table's undos after an update. Together they take no more room than the table."""
    undos = [Undo(_digests(held.shards[name]), replaced)] if replaced else []
    undos = (undos + held.undo.get(name, []))[:_MOST_UNDOS]
    sizes = accumulate(undo.patch.rows.size for undo in undos)
    most = max(len(held.tables[name].room), replaced.rows.size if replaced else 0)
    return [undo for undo, size in zip(undos, sizes, strict=True) if size <= most]
