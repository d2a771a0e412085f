"""`deltadeck ls`."""

import json
import time
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from deltadeck.cli.options import Json, Uri
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format.records import Checkpoint
from deltadeck.units import format_size


def ls(
    uri: Uri,
    as_json: Json = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Include checkpoints that a rollback left behind.")
    ] = False,
) -> None:
    """List the checkpoints in a store, oldest first.

    Example: `deltadeck ls s3://bucket/run --json`
    """

    def listed(catalog: Catalog) -> list[tuple[Checkpoint, bool]]:
        checkpoints = catalog.everything() if everything else catalog.lineage()
        return [(c, not catalog.in_lineage(c.point)) for c in checkpoints]

    store = open_store(uri)
    rows = with_catalog(store, listed)
    if as_json:
        print(json.dumps([_as_json(*row) for row in rows], indent=2))
    elif rows:
        _print_table(rows)
    else:
        print(f"{store.uri} holds no checkpoint")


def _as_json(checkpoint: Checkpoint, abandoned: bool) -> dict[str, object]:
    return {
        "step": checkpoint.step,
        "time": datetime.fromtimestamp(checkpoint.time, UTC).isoformat(timespec="milliseconds"),
        "bytes": checkpoint.written,
        "model_bytes": checkpoint.size,
        "kept": checkpoint.keep,
        "timeline": checkpoint.point.timeline,
        "abandoned": abandoned,
    }


def _print_table(rows: list[tuple[Checkpoint, bool]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(name, justify="right") for name in ("STEP", "AGE", "WRITTEN", "OF MODEL"))
    table = Table(*numbers, "", box=None, pad_edge=False)
    for checkpoint, abandoned in rows:
        table.add_row(
            str(checkpoint.step),
            str(timedelta(seconds=max(round(time.time() - checkpoint.time), 0))),
            format_size(checkpoint.written),
            f"{checkpoint.written / max(checkpoint.size, 1):.1%}",
            " ".join(["kept"] * checkpoint.keep + ["abandoned"] * abandoned),
        )
    Console().print(table)
