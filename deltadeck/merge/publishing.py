"""The last step of a merge: the indexes, the history and the ledger that make its work count."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.merge import collection, tasks, usage
from deltadeck.merge.retention import apply_retention
from deltadeck.merge.tasks import RANK_THREADS, BadPlan, Plan, Receipt
from deltadeck.merge.usage import Words
from deltadeck.store.catalog import ledgers
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.indexes import Chain, IndexReader, in_parallel
from deltadeck.store.format import index, keys, layers, records
from deltadeck.store.format.index import Resolved
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import Edit, Garbage, History, Ledger
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint

Uses = dict[Point, Checkpoint]
"""The checkpoints whose objects must stay, each at its position: the listed, then the pinned."""


@dataclass(frozen=True)
class _Prepared:
    """What a merge has stored for its ledger to name."""

    covered: set[Point]
    points: set[Point]
    edits: list[Edit]
    history: str
    usage: str
    garbage: list[Garbage]
    stored: int
    written: list[str]


def publish_ledger(
    planned: Catalog, plan: Plan, policy: Retention | None, drop: bool, reindex: bool = True
) -> bool:
    """Make a plan that is carried out take effect. False if nothing is new, or it is too late.

    Unless `reindex`, the plan has no tasks and as little as possible is written.
    """
    store, prepared = planned.store, None
    while True:
        # Opened anew, so that it has every marker that came before the plan's checkpoint.
        catalog = Catalog(store, planned)
        if catalog.version != planned.version or not catalog.in_lineage(plan.point):
            if (
                prepared
                and catalog.version - 1 <= planned.version
                and catalog.ledger.history != prepared.history
            ):
                store.delete(prepared.written)
            return False
        catalog.assume(policy)
        kept = apply_retention(catalog, plan.point, drop).kept
        if not (plan.tasks or _is_news(catalog, kept)):
            return False
        uses = {checkpoint.point: checkpoint for checkpoint in kept} | _pins(catalog, plan.point)
        # A tag or a claim that came meanwhile calls for new work only if it holds something more.
        if not (prepared and prepared.covered >= uses.keys()):
            prepared = _prepare(catalog, plan, uses, len(kept), reindex)
        if ledgers.append(store, catalog.found, _next_ledger(catalog, plan.point, prepared)):
            return True


def _is_news(catalog: Catalog, kept: list[Checkpoint]) -> bool:
    return (
        kept != catalog.history.checkpoints
        or catalog.ledger.retention != catalog.found.ledger.retention
        or not catalog.ledger.usage
        or catalog.store.exists(keys.plan(catalog.version + 1))
    )


def _pins(catalog: Catalog, frontier: Point) -> Uses:
    later = (line for line in catalog.ledger.timelines if line.number > frontier.timeline)
    return {Point(line.number, line.first_seq - 1): line.pin for line in later if line.pin}


def _next_ledger(catalog: Catalog, frontier: Point, prepared: _Prepared) -> Ledger:
    old = catalog.ledger
    listed = (e for e in old.edits if e.point > frontier or e.point in prepared.points)
    return replace(
        old,
        version=old.version + 1,
        frontier=frontier,
        history=prepared.history,
        usage=prepared.usage,
        timelines=[line for line in old.timelines if line.number >= frontier.timeline],
        edits=[edit for edit in listed if edit.point > frontier or edit not in prepared.edits],
        garbage=prepared.garbage,
        stored=prepared.stored,
    )


def _prepare(catalog: Catalog, plan: Plan, uses: Uses, listed: int, reindex: bool) -> _Prepared:
    store, ledger, version = catalog.store, catalog.ledger, catalog.version + 1
    head, unknown, parts = uses[plan.point], uses, []
    with suppress(Damaged):  # The table can be made again, from every listed checkpoint.
        known = usage.load(store, ledger.usage)
        unknown = {p: c for p, c in uses.items() if p > ledger.frontier or p >= plan.point}
        parts.append(usage.before(known, min(unknown)))
        del known
    outdated = reindex and (plan.tasks or head.first <= head.point.seq)
    base, deltas = keys.base(plan.point, version) if outdated else None, 0
    for rows, size in _Indexer(catalog, plan, unknown, base).run():
        parts.append(rows)
        deltas += size
    rows = usage.combine(parts, list(uses))

    head = replace(head, deltas=deltas)
    head = replace(head, base=base, first=head.point.seq + 1) if base else head
    ended = (replace(t, pin=None) for t in ledger.timelines if t.number < plan.point.timeline)
    history = History(
        [*list(uses.values())[: listed - 1], head],
        [*catalog.history.timelines, *ended],
        [finding for finding in catalog.findings.all if finding.point <= plan.point],
    )
    # In several lists, so that the bound on bytes takes no more than it has to.
    list_bytes = max(head.size // 2, 1 << 20) if reindex else sys.maxsize
    garbage, stored = collection.list_garbage(catalog, plan.point, rows[0], list_bytes)
    names = keys.history(version), keys.usage(version)
    stored += records.save(store, names[0], history)
    usage.save(store, names[1], rows)
    indexes = [keys.index(base, rank) for rank in range(head.ranks)] if base else []
    written = [*names, *indexes, *(entry.key for entry in garbage if entry.version == version)]
    points = {checkpoint.point for checkpoint in history.checkpoints}
    return _Prepared(set(uses), points, ledger.edits, *names, garbage, stored, written)


class _Indexer:
    """Goes through the ranks, a few at a time: writes each one's index, and notes what it uses."""

    def __init__(self, catalog: Catalog, plan: Plan, uses: Uses, base: str | None) -> None:
        self._store, self._version = catalog.store, catalog.version + 1
        self._plan, self._uses, self._base = plan, uses, base
        self._reader = IndexReader(self._store)
        self._tasks: dict[int, list[int]] = defaultdict(list)
        for number, task in enumerate(plan.tasks):
            self._tasks[task.rank].append(number)

    def run(self) -> Iterator[tuple[Words, int]]:
        """For each rank: its rows of the usage table, and its bytes of deltas after the merge."""
        ranks = max(checkpoint.ranks for checkpoint in self._uses.values())
        return in_parallel(RANK_THREADS, self._rank, range(ranks))

    def _rank(self, rank: int) -> tuple[Words, int]:
        chain, deltas = Chain(self._reader, rank), 0

        def objects(point: Point, checkpoint: Checkpoint) -> set[str]:
            nonlocal deltas
            if rank >= checkpoint.ranks:
                return set()
            if point != self._plan.point:
                return chain.objects(checkpoint)
            state = self._fold(rank, chain.at(checkpoint))
            deltas = layers.delta_bytes(state.shards)
            if not self._base:
                return chain.objects(checkpoint)
            key = keys.index(self._base, rank)
            records.save(self._store, key, index.whole(state))
            return {key, *state.last.references(), *layers.objects_in(state.shards)}

        rows = usage.rows_of((p, objects(p, checkpoint)) for p, checkpoint in self._uses.items())
        return rows, deltas

    def _fold(self, rank: int, state: Resolved) -> Resolved:
        """Earlier runs may have done the work, so it is checked to be there."""
        store, numbers = self._store, self._tasks.get(rank, [])

        def receipt(number: int) -> Receipt:
            return records.fetch(store, keys.receipt(self._version, number), Receipt)

        try:
            receipts = in_parallel(store.readers, receipt, numbers)
            done = zip((self._plan.tasks[number] for number in numbers), receipts, strict=True)
            shards = tasks.folded(state.shards, done)
        except Damaged as damage:
            raise BadPlan(str(damage)) from damage
        outputs = layers.objects_in(shards) - layers.objects_in(state.shards) if numbers else ()
        if not all(in_parallel(store.readers, store.exists, outputs)):
            raise BadPlan("a merge's output is missing")
        return state._replace(shards=shards)
