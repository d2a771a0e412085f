"""A merge from start to end: plan, fold, settle, collect. Safe to kill, or to run twice at once."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from deltadeck.errors import ConfigError, Damaged
from deltadeck.merge import collection, merger, settle, tasks
from deltadeck.merge.planner import Bound
from deltadeck.merge.tasks import Plan, Receipt
from deltadeck.reports import MergeReport
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys, layers, records
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Manifest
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
    """This process does the tasks whose number is `index` modulo `workers`."""

    def __post_init__(self) -> None:
        if not 0 <= self.index < self.workers:
            raise ConfigError(f"there is no index {self.index} among {self.workers} worker(s)")
        if not self.bound.reads >= 1:
            raise ConfigError(f"the bound is {self.bound.reads}; a restore reads at least 1 model")
        if self.memory < (least := _PYTHON_BYTES + merger.WORKER_BYTES):
            raise ConfigError(
                f"a merge needs {format_size(least)} of memory, not {format_size(self.memory)}"
            )


def merge(store: Store, options: Options) -> MergeReport:
    report, resumed = with_catalog(store, partial(_merge_once, options))
    if resumed and options.workers == 1:  # That plan was a killed run's, and more has come since.
        second, _ = with_catalog(store, partial(_merge_once, options))
        written, folds = report.written_bytes + second.written_bytes, report.folds + second.folds
        published = report.published or second.published
        report = replace(second, published=published, written_bytes=written, folds=folds)
    if not options.collect:
        return report
    deleted, collect_after = collection.collect(store, options.grace)
    return replace(report, deleted_objects=deleted, collect_after=collect_after)


def _merge_once(options: Options, catalog: Catalog) -> tuple[MergeReport, bool]:
    """Also returns whether another plan may find more to do."""
    if catalog.head is None:
        return MergeReport(), False
    store, version, head = catalog.store, catalog.version + 1, catalog.checkpoint(catalog.head)
    store.prepare()  # A copy of a folder store may have lost its empty folders.
    key, plan = keys.plan(version), None
    if not store.exists(key):
        plan = tasks.make_plan(store, head.point, catalog.manifest(head.point), options.bound)
        if plan.tasks and not store.create(key, records.encode(key, plan)):
            plan = None
    try:
        plan = plan or records.fetch(store, key, Plan)
    except Damaged:
        return _start_over(options, catalog)
    if plan.point > head.point and (later := Catalog(store)).head != head.point:
        return _merge_once(options, later)  # Another worker listed later than we did.
    current = plan.point in (catalog.ledger.frontier, *catalog.fresh)
    if not (current and catalog.in_lineage(plan.point)):
        return _start_over(options, catalog)
    manifest = catalog.manifest(plan.point)
    if not tasks.fits(plan, manifest):
        return _start_over(options, catalog)

    report = MergeReport(
        last_step=head.step,
        last_time=head.time,
        folds=len({(unit.rank, unit.shard) for task in plan.tasks for unit in task}),
        written_bytes=_run_share(store, manifest, plan, version, options),
    )
    names = [keys.receipt(version, number) for number in range(len(plan.tasks))]
    if not store.list(keys.MERGES).issuperset(names):
        return report, False  # Whichever worker finishes last sees them all.
    try:
        merged = _outcome(store, manifest, plan, names) if names else None
    except Damaged:
        return _start_over(options, catalog)
    verdict = settle.judge(catalog, plan.point, options.retention, options.collect)
    published = settle.settle(catalog, verdict.ledger, merged)
    return replace(report, published=published), plan.point < head.point


def _outcome(store: Store, manifest: Manifest, plan: Plan, names: list[str]) -> Manifest:
    """The merged checkpoint. Earlier runs may have done the work, so it is checked to be there."""
    with ThreadPoolExecutor(store.readers) as pool:
        receipts = list(pool.map(lambda name: records.fetch(store, name, Receipt), names))
    merged = tasks.merged_manifest(manifest, plan, receipts)
    if layers.objects_of(merged) - layers.objects_of(manifest) - store.list(keys.OBJECTS):
        raise Damaged("a merge's output is missing")
    return merged


def _start_over(options: Options, catalog: Catalog) -> tuple[MergeReport, bool]:
    """Void a plan that is damaged, or that a rollback left behind, by a ledger with no folds."""
    head = catalog.find()
    verdict = settle.judge(catalog, head.point, options.retention, options.collect)
    published = settle.settle(catalog, verdict.ledger, None)
    return MergeReport(published, head.step, head.time), True


def _run_share(store: Store, manifest: Manifest, plan: Plan, version: int, options: Options) -> int:
    """Do this worker's tasks that have no receipt yet, and return the bytes written."""

    def run(number: int) -> int:
        task, key = plan.tasks[number], keys.receipt(version, number)
        receipt = merger.run_task(store, manifest, task, plan.point, version)
        store.create(key, records.encode(key, receipt))
        return sum(
            layers.stored_size(unit.shard_in(manifest).box, chunks)
            for unit, chunks in zip(task, receipt.outputs, strict=True)
        )

    done = store.list(keys.MERGES)
    share = range(options.index, len(plan.tasks), options.workers)
    affordable = (options.memory - _PYTHON_BYTES) // merger.WORKER_BYTES
    pool = ThreadPoolExecutor(min(affordable, len(os.sched_getaffinity(0))))
    try:
        return sum(pool.map(run, (n for n in share if keys.receipt(version, n) not in done)))
    finally:
        pool.shutdown(cancel_futures=True)
