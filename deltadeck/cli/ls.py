"""`deltadeck ls`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
import typer

from deltadeck.cli.options import Json, Uri
from deltadeck.cli.tables import print_table
from deltadeck.runs.info import CheckpointInfo
from deltadeck.runs.run import Run
from deltadeck.units import format_size


def ls(
    uri: Uri,
    as_json: Json = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Include checkpoints that a rollback left behind.")
    ] = False,
) -> None:
    """List the checkpoints in a store, oldest first, with their tags and metrics.

    Example: `deltadeck ls s3://bucket/run --json`
    """
    run = Run(uri)
    checkpoints = run.checkpoints(abandoned=everything)
    if as_json:
        print(msgspec.json.format(to_json(checkpoints)))
    elif checkpoints:
        _print_table(checkpoints)
    else:
        print(f"{run.uri} holds no checkpoint")


def to_json(checkpoints: CheckpointInfo | list[CheckpointInfo]) -> str:
    """A metric that is not finite becomes null, since JSON has no such numbers."""

    def fields(checkpoint: CheckpointInfo) -> dict[str, object]:
        return vars(checkpoint) | {"time": checkpoint.time.isoformat(timespec="milliseconds")}

    value = list(map(fields, checkpoints)) if isinstance(checkpoints, list) else fields(checkpoints)
    return msgspec.json.encode(value).decode()


def _print_table(checkpoints: list[CheckpointInfo]) -> None:
    now = datetime.now(UTC)
    rows = [
        {
            "STEP": str(c.step),
            "AGE": str(timedelta(seconds=max(round((now - c.time).total_seconds()), 0))),
            "WRITTEN": format_size(c.bytes),
            "OF MODEL": f"{c.bytes / max(c.model_bytes, 1):.1%}",
            "TAGS": " ".join(c.tags),
            "METRICS": " ".join(f"{name}={value:.6g}" for name, value in c.metrics.items()),
            "NOTES": ", ".join(
                ["kept"] * c.kept + ["not finite"] * (not c.finite) + ["abandoned"] * c.abandoned
            ),
        }
        for c in checkpoints
    ]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    cells = ([row[heading] for heading in headings] for row in rows)
    print_table(headings, cells, text=("TAGS", "METRICS", "NOTES"))
