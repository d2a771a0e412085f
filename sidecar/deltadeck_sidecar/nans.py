"""Marks in the store where each table begins to hold NaNs or infinities, and where that ends.

Rows are examined on their way out. While all are finite nothing else is done. Once some are not,
each commit is laid on the bad rows that are known, and only when none of those is left, though
others may be, is the shard read back. So a sidecar that starts knowing nothing still gets it right.
"""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from deltadeck.errors import Damaged
from deltadeck.staging.protocol import PartNote
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.standing import Standing, with_standing
from deltadeck.store.format import keys, layers, records
from deltadeck.store.format.floats import KINDS, Kind, nonfinite_rows
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Commit, Shard
from deltadeck.store.io.reader import read_ids
from deltadeck_sidecar import bad_rows
from deltadeck_sidecar.bad_rows import MOST_ROWS, NONE, UNKNOWN, BadRows

log = logging.getLogger("deltadeck.sidecar")

Place = tuple[str, int]
"""A table's name, and a shard's position among this rank's shards of that table."""

_WORDS = {"nan": "NaNs", "inf": "infinities"}


class BadChunk(NamedTuple):
    table: str
    offset: int
    kind: Kind
    found: BadRows


def scan(note: PartNote, payload: memoryview) -> list[BadChunk]:
    """The chunks of a part that are not finite. Any thread may call this."""
    found = []
    for chunk in note.chunks:
        rows = payload[chunk.offset : chunk.offset + chunk.count * chunk.width]
        for kind, flags in nonfinite_rows(rows, chunk.dtype, chunk.width).items():
            bad = BadRows.of(np.flatnonzero(flags))
            found.append(BadChunk(chunk.table, chunk.offset, kind, bad))
    return found


@dataclass
class _Known:
    """What is known before one rank's commit. Tables go by their hashes, as in the store."""

    standing: dict[tuple[str, int], str] = field(default_factory=dict)
    """By table and rank, the kind of each finding that this rank is to confirm or take back."""
    marked: set[tuple[str, int, str]] = field(default_factory=set)
    """The table, rank and kind of each marker that is stored for the commit already."""
    doubted: set[tuple[str, Kind]] = field(default_factory=set)
    """What may be in the rows that this sidecar has not seen."""
    rows: dict[tuple[Place, Kind], BadRows] = field(default_factory=dict)
    settled: bool = False


class ValueWatch:
    """Follows one lane. Call it in the order of the slots, and again if the store fails."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._begin(Point(0, 0), 0, None)

    def add_part(self, key: str, found: list[BadChunk]) -> None:
        """Note a part's bad chunks. A marker outlives this sidecar, which the slot will not."""
        self._expect(keys.point_of(key), keys.rank_of(key))
        for table, offset, kind, bad in found:
            known, name = self._load(), keys.table_hash(table)
            if known.standing.get((name, self._rank)) not in ("nan", kind):
                self._mark(known, name, self._rank, kind)
            room = max(MOST_ROWS - self._remembered[table, kind], 1)
            self._in_chunks[kind][key, offset] = bad = BadRows.of(*bad, most=room)
            self._remembered[table, kind] += len(bad.rows)
        self._scanned.add(key)

    def commit(self, point: Point, rank: int, record: bytes) -> None:
        """Put this rank's markers for a checkpoint right. Its commit is stored after them."""
        self._expect(point, rank)
        known, after = self._load(), _Known()
        if not known.settled and (known.standing or known.marked or known.doubted):
            key = keys.commit(point, rank)
            shards = records.decode(self._store.uri, key, record, Commit).state.shards
            after = self._examine(known, shards)
            self._publish(known, after, shards)
        sure = self._known is not None and not known.settled
        self._begin(Point(point.timeline, point.seq + 1), rank, after if sure else None)

    def _begin(self, point: Point, rank: int, known: _Known | None) -> None:
        self._point, self._rank, self._known = point, rank, known
        self._scanned: set[str] = set()
        self._in_chunks: dict[Kind, dict[tuple[str, int], BadRows]] = defaultdict(dict)
        self._remembered: Counter[tuple[str, Kind]] = Counter()

    def _expect(self, point: Point, rank: int) -> None:
        if (point, rank) != (self._point, self._rank):
            self._begin(point, rank, None)

    def _load(self) -> _Known:
        if self._known is None:
            try:
                self._known = with_standing(self._store, self._point, self._known_from)
            except Damaged as damage:  # Checkpoints must go on, and a restore will report it.
                log.warning("cannot tell which tables were not finite so far: %s", damage)
                self._known = _Known()
        return self._known

    def _known_from(self, store: Standing) -> _Known:
        if store.settled:
            return _Known(settled=True)
        rank, before, at = self._rank, store.findings_before(), list(store.findings_at(self._rank))
        # Rank 0 answers for the ranks that an earlier timeline had and this one has not.
        own = (f for f in before if f.rank == rank or (rank == 0 and f.rank >= store.ranks))
        # Rows may have come from any rank, and a finding of NaNs hides one of infinities.
        doubted = {(f.table, k) for f in (*before, *at) for k in KINDS if f.kind in ("nan", k)}
        marked = {(f.table, f.rank, str(f.kind)) for f in at}
        return _Known({(f.table, f.rank): f.kind for f in own}, marked, doubted)

    def _examine(self, known: _Known, shards: list[Shard]) -> _Known:
        """Work out what will be known after the commit."""
        after, worst = _Known(), dict[str, Kind]()
        for place, shard in zip(layers.places(s.name for s in shards), shards, strict=True):
            if shard.copy_of:
                continue
            ids_of = lru_cache(maxsize=4)(partial(read_ids, self._store, shard.box))
            for kind in KINDS:
                bad = self._before(known, place, shard, kind)
                bad = bad_rows.overwrite(bad, shard, self._in_chunks[kind], ids_of)
                if not (len(bad.rows) or bad.complete or worst.get(shard.name) in ("nan", kind)):
                    bad = self._search(place, shard, kind)
                if len(bad.rows) and worst.get(shard.name) != "nan":
                    worst[shard.name] = kind
                if len(bad.rows) or not bad.complete:
                    after.rows[place, kind] = bad
        for shard in shards:  # A tied table is as bad as the one that holds its rows.
            if shard.copy_of and shard.copy_of[0] == self._rank and shard.copy_of[1] in worst:
                worst[shard.name] = worst[shard.copy_of[1]]
        after.standing = {(keys.table_hash(t), self._rank): kind for t, kind in worst.items()}
        return after

    def _before(self, known: _Known, place: Place, shard: Shard, kind: Kind) -> BadRows:
        """The bad rows of a shard below the chunks that this sidecar has seen."""
        if (keys.table_hash(shard.name), kind) in known.doubted:
            unseen = shard.extends or any(c.object not in self._scanned for c in shard.chunks)
            return UNKNOWN if unseen else NONE
        return known.rows.get((place, kind), NONE) if shard.extends else NONE

    def _search(self, place: Place, shard: Shard, kind: Kind) -> BadRows:
        def search(store: Standing) -> BadRows:
            if not shard.extends:
                return bad_rows.search(self._store, shard, kind)
            shards = store.shards_before(self._rank)
            below = dict(zip(layers.places(s.name for s in shards), shards, strict=True)).get(place)
            whole = layers.lay_on(below, shard, keys.commit(self._point, self._rank))
            return bad_rows.search(self._store, whole, kind)

        try:
            return with_standing(self._store, self._point, search)
        except Damaged as damage:
            log.warning("cannot tell whether %s is finite again: %s", shard.name, damage)
            self._known = None  # So the next commit asks the store again.
            return BadRows.of(np.zeros(1, np.int64), complete=False)

    def _publish(self, known: _Known, after: _Known, shards: list[Shard]) -> None:
        """Leave exactly one marker for each table whose kind has changed."""
        changes = {
            (*where, after.standing.get(where, "finite"))
            for where in (*known.standing, *after.standing)
            if known.standing.get(where) != after.standing.get(where)
        }
        for change in changes:
            self._mark(known, *change)
        # A pre-copy may have shipped bad rows that were overwritten before the checkpoint closed.
        if stale := known.marked - changes:
            self._store.delete([keys.finding(k, self._point, t, rank) for t, rank, k in stale])
        names = {keys.table_hash(shard.name): shard.name for shard in shards} if changes else {}
        for table, rank, kind in changes:
            if kind == "finite" and rank == self._rank and table in names:
                log.info("%s is finite again", names[table])
            elif kind == "nan" or (kind == "inf" and self._point.seq > 1):
                log.warning(
                    "%s holds %s; the checkpoint before them is retained",
                    names[table],
                    _WORDS[kind],
                )

    def _mark(self, known: _Known, table: str, rank: int, kind: str) -> None:
        if (table, rank, kind) not in known.marked:
            self._store.put(keys.finding(kind, self._point, table, rank), b"")
            known.marked.add((table, rank, kind))
