"""A merge from start to end: plan, fold, publish, collect. It is safe to kill, or to run twice."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial

from msgspec.structs import replace

from deltadeck.errors import ConfigError, Damaged
from deltadeck.merge import collection, merger, summary, tasks
from deltadeck.merge.planner import Bound
from deltadeck.merge.publishing import publish_ledger
from deltadeck.merge.tasks import BadPlan, Plan
from deltadeck.reports import MergeReport
from deltadeck.store.backends.interface import Full, Store
from deltadeck.store.catalog import labels, ledgers, timeline
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.catalog.indexes import Chain, IndexReader, in_parallel
from deltadeck.store.format import keys, layers, records
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint, Shard
from deltadeck.units import format_size

_PYTHON_BYTES = 100 << 20


@dataclass(frozen=True)
class Options:
    bound: Bound = field(default_factory=Bound)
    retention: Retention | None = None
    """None for the policy that is stored with the run."""
    grace: float = 600.0
    collect: bool = True
    memory: int = 512 << 20
    workers: int = 1
    index: int = 0
    """Which of `workers` equal shares of the tasks this process does."""
    upgrade: bool = False
    """Whether to convert a store of format 1, which shuts out the release that wrote it."""

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.workers:
            raise ConfigError(f"there is no index {self.index} among {self.workers} worker(s)")
        if self.memory < (least := _PYTHON_BYTES + merger.WORKER_BYTES):
            raise ConfigError(
                f"a merge needs {format_size(least)} of memory, not {format_size(self.memory)}"
            )


def merge(store: Store, options: Options) -> MergeReport:
    if options.upgrade:
        timeline.upgrade(store)
    labels.require_format_2(Catalog(store))
    # Before the folds too, which need room.
    deleted = collection.collect(store, options.grace)[0] if options.collect else 0
    try:
        report = _merge(store, options)
    except Full:
        if not options.collect:
            raise
        deleted += _make_room(store, options)
        try:
            report = _merge(store, options)
        except Full:
            _make_room(store, options)  # What was folded so far must not take the trainer's room.
            raise
    if options.collect:
        count, collect_after = collection.collect(store, options.grace)
        report = replace(report, deleted_objects=deleted + count, collect_after=collect_after)
    return with_catalog(store, partial(_with_summary, report))


def _with_summary(report: MergeReport, catalog: Catalog) -> MergeReport:
    checkpoints, stored = summary.newest_checkpoints(catalog), summary.stored_bytes(catalog)
    return replace(report, checkpoints=checkpoints, stored_bytes=stored)


def _merge(store: Store, options: Options) -> MergeReport:
    report, resumed = with_catalog(store, partial(_merge_once, options))
    if resumed and options.workers == 1:  # That plan was a killed run's, and more has come since.
        second, _ = with_catalog(store, partial(_merge_once, options))
        written, folds = report.written_bytes + second.written_bytes, report.folds + second.folds
        published = report.published or second.published
        report = replace(second, published=published, written_bytes=written, folds=folds)
    return report


def _make_room(store: Store, options: Options) -> int:
    """On a full store: delete all garbage, apply retention with no folds, and delete again."""

    def unlist(catalog: Catalog) -> None:
        plan = Plan(catalog.find().point, [])
        try:
            publish_ledger(catalog, plan, options.retention, drop=True, reindex=False)
        except Full:  # There is no room even for a ledger, so give up what can be worked out again.
            store.delete([keys.root(point) for point in catalog.fresh[:-1]])
            ledgers.prune(store, catalog.found, kept=2)
            publish_ledger(catalog, plan, options.retention, drop=True, reindex=False)

    deleted = collection.collect(store, grace=0, spare_readers=False)[0]
    with_catalog(store, unlist)
    return deleted + collection.collect(store, grace=0, spare_readers=False)[0]


def _merge_once(options: Options, catalog: Catalog) -> tuple[MergeReport, bool]:
    """Also returns whether another plan may find more to do."""
    if catalog.head is None:
        return MergeReport(), False
    store, version, head = catalog.store, catalog.version + 1, catalog.find()
    store.prepare()  # A copy of a folder store may have lost its empty folders.
    report = MergeReport(last_step=head.step, last_time=head.time)
    try:
        plan = _plan(catalog, head, options.bound)
        if plan.point > head.point and (later := Catalog(store)).head != head.point:
            return _merge_once(options, later)  # Another worker looked later than we did.
        current = plan.point in (catalog.ledger.frontier, *catalog.fresh)
        if not (current and catalog.in_lineage(plan.point)):
            raise BadPlan("a rollback has left the plan's checkpoint behind")
        folds = len({(task.rank, unit.shard) for task in plan.tasks for unit in task.units})
        written, whole = _run_share(store, catalog.checkpoint(plan.point), plan, version, options)
        report = replace(report, folds=folds, written_bytes=written)
        # Whichever worker finishes last sees every receipt.
        published = whole and publish_ledger(catalog, plan, options.retention, options.collect)
    except BadPlan:  # A merge with no folds voids it.
        published = publish_ledger(
            catalog, Plan(head.point, []), options.retention, options.collect
        )
        return replace(report, published=published), True
    return replace(report, published=published), whole and plan.point < head.point


def _plan(catalog: Catalog, head: Checkpoint, bound: Bound) -> Plan:
    """The plan that another worker or an earlier run has stored, or else a new one."""
    store, key = catalog.store, keys.plan(catalog.version + 1)
    if not store.exists(key):
        plan = tasks.make_plan(store, head, bound)
        if not plan.tasks or store.create(key, records.encode(key, plan, compress=True)):
            return plan
    try:
        return records.fetch(store, key, Plan)
    except Damaged as damage:
        raise BadPlan(str(damage)) from damage


def _run_share(
    store: Store, checkpoint: Checkpoint, plan: Plan, version: int, options: Options
) -> tuple[int, bool]:
    """Do this worker's tasks that have no receipt. Returns the bytes, and whether all have one."""
    if not plan.tasks:
        return 0, True
    affordable = (options.memory - _PYTHON_BYTES) // merger.WORKER_BYTES
    threads, reader = min(affordable, len(os.sched_getaffinity(0))), IndexReader(store)

    @lru_cache(threads + 1)
    def shards_of(rank: int) -> list[Shard]:
        return Chain(reader, rank).at(checkpoint).shards if rank < checkpoint.ranks else []

    def run(number: int) -> int:
        task, key = plan.tasks[number], keys.receipt(version, number)
        tasks.check(task, shards := shards_of(task.rank))
        receipt = merger.run_task(store.for_one_pass(), shards, task.units, plan.point, version)
        if not store.create(key, records.encode(key, receipt)):  # Another worker came first.
            store.delete({chunk.object for chunks in receipt.outputs for chunk in chunks})
        pairs = zip(task.units, receipt.outputs, strict=True)
        return sum(layers.stored_size(shards[unit.shard].box, chunks) for unit, chunks in pairs)

    def undone(numbers: Iterable[int]) -> list[int]:
        done = store.list(keys.MERGES)
        return [number for number in numbers if keys.receipt(version, number) not in done]

    # Neighbouring tasks go to one worker, so that it reads few ranks' indexes.
    count, (index, workers) = len(plan.tasks), (options.index, options.workers)
    share = range(count * index // workers, count * (index + 1) // workers)
    written = sum(in_parallel(threads, run, undone(share)))
    return written, not undone(number for number in range(count) if number not in share)
