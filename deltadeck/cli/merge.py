"""`deltadeck merge`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from deltadeck.cli.options import Json, Uri
from deltadeck.errors import ConfigError, DeltaDeckError
from deltadeck.merge.due import DEFAULT_BOUND
from deltadeck.reports import MergeReport
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format.policy import Retention
from deltadeck.units import format_size, parse_duration, parse_size

if TYPE_CHECKING:
    from deltadeck.merge.run import Options

_Option = typer.Option


def merge(
    uri: Uri,
    dry_run: Annotated[bool, _Option("--dry-run", help="Print the plan and why.")] = False,
    bound: Annotated[
        float, _Option(help="What a restore may read, in model sizes.")
    ] = DEFAULT_BOUND,
    keep_last: Annotated[int | None, _Option(help="Retain the newest N checkpoints.")] = None,
    keep_every: Annotated[str | None, _Option(help="Retain one in each such period.")] = None,
    keep_for: Annotated[str | None, _Option(help="Retain them up to this age.")] = None,
    keep_best: Annotated[int | None, _Option(help="Retain the best N by a metric.")] = None,
    by: Annotated[str | None, _Option(help="That metric's name.")] = None,
    mode: Annotated[str | None, _Option(help="Whether its `max` or its `min` is best.")] = None,
    upgrade: Annotated[
        bool, _Option("--upgrade", help="Convert a store of format 1, and shut out its writers.")
    ] = False,
    grace: Annotated[str, _Option(help="How long unneeded objects stay for readers.")] = "10m",
    collect: Annotated[bool, _Option(help="Apply retention, and delete garbage.")] = True,
    memory: Annotated[str, _Option(help="The memory to stay within.")] = "512Mi",
    workers: Annotated[int, _Option(help="How many processes share this merge.")] = 1,
    index: Annotated[
        int, _Option(help="Which of them this is.", envvar="JOB_COMPLETION_INDEX")
    ] = 0,
    report: Annotated[Path | None, _Option(help="Also write the result here, as JSON.")] = None,
    as_json: Json = False,
) -> None:
    """Fold deltas, apply retention and delete garbage. Safe beside a running trainer.

    The keep options replace the policy that is stored with the run.

    Example: `deltadeck merge s3://bucket/run --dry-run`
    """
    from deltadeck.merge import run  # These load NumPy, which `ls` has no time for.
    from deltadeck.merge.planner import Bound

    try:
        keeps = {"keep_last": keep_last, "keep_every": keep_every, "keep_for": keep_for}
        keeps |= {"keep_best": keep_best, "by": by, "mode": mode}
        given = {name: value for name, value in keeps.items() if value is not None}
        options = run.Options(
            bound=Bound(reads=bound),
            retention=Retention(**given) if given else None,  # type: ignore[arg-type]
            grace=parse_duration(grace, "--grace"),
            collect=collect,
            memory=parse_size(memory, "--memory"),
            upgrade=upgrade,
            workers=workers,
            index=index if workers > 1 else 0,
        )
        store = open_store(uri)
        if dry_run:
            lines = with_catalog(store, lambda catalog: _explain(catalog, options))
            print(msgspec.json.encode(lines).decode() if as_json else "\n".join(lines))
            return
        result = run.merge(store, options)
    except DeltaDeckError as error:
        _write(report, MergeReport(error=str(error)[:1000]))
        raise
    _write(report, result)
    print(msgspec.json.encode(result).decode() if as_json else _summary(result))


def _write(path: Path | None, report: MergeReport) -> None:
    try:
        if path:
            path.write_bytes(msgspec.json.encode(report))
    except OSError as error:
        raise ConfigError(f"cannot write the report to {path}: {error.strerror}") from error


def _summary(report: MergeReport) -> str:
    if report.last_step is None:
        return "the store holds no checkpoint"
    return (
        f"folded {report.folds} shard(s), wrote {format_size(report.written_bytes)},"
        f" deleted {report.deleted_objects} object(s); the newest step is {report.last_step}"
    )


def _explain(catalog: Catalog, options: "Options") -> list[str]:
    from deltadeck.merge import retention, tasks
    from deltadeck.store.format import layers

    catalog.assume(options.retention)
    head, reads, folds = catalog.find(), 0, []
    for rank, shards, found in tasks.folds(catalog.store, head, options.bound):
        reads += sum(layers.stored_size(shard.box, shard.chunks) for shard in shards)
        folds += [
            f"{shards[n].name} (rank {rank}), writing {format_size(fold.writes)}: {fold.reason}"
            for n, fold in found.items()
        ]
    lines = [
        f"A restore of step {head.step} reads {format_size(reads)}, which is"
        f" {reads / max(head.size, 1):.2f} model sizes; the bound is {options.bound.reads:g}.",
        *(folds or ["Every table is within the bound, so nothing is folded."]),
    ]
    dropped = retention.apply_retention(catalog, head.point, options.collect).dropped
    steps = ", ".join(str(checkpoint.step) for checkpoint in dropped)
    return [*lines, f"Retention drops steps {steps}." if dropped else "Retention drops nothing."]
