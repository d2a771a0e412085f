"""Gets from the checkpoint that is held to the store's newest, reading as little as it can.

Each way of getting there is a guess that the stored digests prove or refute: the chunks written
since, then the ranges whose chunks differ, then the whole table.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from deltadeck.errors import ConfigError
from deltadeck.mirror import changes, selection
from deltadeck.mirror.changes import Guess
from deltadeck.mirror.disk import Disk, Journal
from deltadeck.mirror.version import Table, Version, box_of
from deltadeck.store.backends.interface import Missing, Store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format import keys, layers, records
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Commit, Manifest, Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink
from deltadeck.verify import digests
from deltadeck.verify.checkpoints import mismatch

Advance = Callable[[int], object]
_MOST_COMMITS = 256
"""Beyond this many, reading a merge's output costs less than finding what it replaced."""


def next_version(
    catalog: Catalog, held: Version | None, disk: Disk, patterns: Sequence[str], advance: Advance
) -> Version:
    """The newest checkpoint, on disk and proved. The held tables are not written to."""
    checkpoint = catalog.find()
    wanted = selection.served(catalog.manifest(checkpoint.point), patterns)
    if patterns and not wanted:
        raise ConfigError(
            f"no tensor of step {checkpoint.step} matches {', '.join(patterns)};"
            ' names are dotted paths, as "model.emb.weight", and optimizer state is never served'
        )
    with disk.errors(), disk.journal() as journal:
        tables = _patched(catalog, held, wanted, journal, advance) if held else {}
        rest = {name: shards for name, shards in wanted.items() if name not in tables}
        tables |= _loaded(catalog.store, rest, disk, advance)
        nonce = catalog.timeline(checkpoint.point.timeline).nonce
        tables = {name: tables[name] for name in wanted}
        version = Version(checkpoint, nonce, tables, wanted, journal.patches(tables))
        disk.remember(version, journal)
    return version


def _patched(
    catalog: Catalog,
    held: Version,
    wanted: dict[str, list[Shard]],
    journal: Journal,
    advance: Advance,
) -> dict[str, Table]:
    """The held tables that the journal brings up to date."""
    alike = [name for name in wanted if _form(held.shards.get(name, [])) == _form(wanted[name])]
    todo = [name for name in alike if _digests(held.shards[name]) != _digests(wanted[name])]

    def guess(choose: Callable[[Shard, Shard], list[Chunk]]) -> list[Guess]:
        guesses = []
        for name in todo:
            old, new = held.shards[name], wanted[name]
            pairs = zip(old, new, strict=True)
            chunks = [choose(was, now) if was.digest != now.digest else [] for was, now in pairs]
            guesses.append(Guess(held.tables[name], old, new, chunks))
        return guesses

    def attempt(guesses: list[Guess]) -> None:
        proved = changes.prove(catalog.store, guesses, journal, advance)
        todo[:] = [name for name in todo if name not in proved]

    since, head = held.checkpoint.point, catalog.find().point
    if head.timeline == since.timeline or catalog.timeline(head.timeline).descends_from(since):

        def newer(_: Shard, shard: Shard) -> list[Chunk]:
            return [chunk for chunk in shard.chunks if keys.point_of(chunk.object) > since]

        if todo and since < catalog.ledger.frontier and head.timeline == since.timeline:
            with suppress(Missing):  # Collected already: the merge's output has those rows too.
                unmerged = _as_committed(catalog, since, head)
                committed = guess(lambda _, s: layers.visible(s.box, unmerged[s.name, s.box]))
                rivals = zip(committed, guess(newer), strict=True)
                attempt([ours for ours, merged in rivals if ours.size() < merged.size()])
        attempt(guess(newer))
    attempt(guess(_differing_ranges))
    return {name: held.tables[name] for name in alike if name not in todo}


def _form(shards: list[Shard]) -> list[object]:
    return [(shard.dtype, shard.shape, shard.box) for shard in shards]


def _digests(shards: list[Shard]) -> list[int]:
    return [shard.digest for shard in shards]


def _as_committed(
    catalog: Catalog, since: Point, head: Point
) -> dict[tuple[str, Box], list[Chunk]]:
    """The chunks that the trainers wrote after `since`, as they were before a merge."""
    store, ranks = catalog.store, catalog.timeline(head.timeline).ranks
    chunks: dict[tuple[str, Box], list[Chunk]] = defaultdict(list)
    if (head.seq - since.seq) * ranks > _MOST_COMMITS:
        return chunks
    with ThreadPoolExecutor(store.readers) as pool:
        for seq in range(since.seq + 1, head.seq + 1):
            names = [keys.commit(Point(head.timeline, seq), rank) for rank in range(ranks)]
            commits = pool.map(lambda key: records.fetch(store, key, Commit), names)
            tables = Tables(Manifest([commit.state for commit in commits]))
            for name in tables.names():
                for box, shard in {s.box: s for s in reversed(tables.held(name))}.items():
                    chunks[name, box] += shard.chunks
    return chunks


def _differing_ranges(old: Shard, new: Shard) -> list[Chunk]:
    """All that lies in the ranges where the stacks differ: a rollback uncovers older rows."""
    rows = new.box.range_rows
    differing = {chunk.start // rows for chunk in set(old.chunks) ^ set(new.chunks)}
    return [chunk for chunk in new.chunks if chunk.start // rows in differing]


def _loaded(
    store: Store, wanted: dict[str, list[Shard]], disk: Disk, advance: Advance
) -> dict[str, Table]:
    tables, requests = disk.new_tables(wanted), []
    for name, shards in wanted.items():
        requests += reader.requests_for(shards, ArraySink(tables[name].matrix, box_of(shards)))
    reader.read(store, requests, advance)
    for name, shards in wanted.items():
        if not digests.agrees(tables[name].matrix, shards):
            raise mismatch(store, name)
    return tables
