"""`deltadeck inspect`."""

from collections import defaultdict
from typing import Annotated

import msgspec
import typer

from deltadeck.cli.options import Json, Uri
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys, layers
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Shard
from deltadeck.units import format_size


class TableReport(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    shards: int
    bytes: int
    changed_bytes: int | None
    """Of rows that this checkpoint wrote. None once a merge has folded them with others."""
    restore_bytes: int
    deltas: int
    same_as: str | None


class Report(msgspec.Struct, frozen=True):
    step: int
    ranks: int
    model_bytes: int
    restore_bytes: int
    restore_objects: int
    tables: list[TableReport]


def inspect(
    uri: Uri,
    step: Annotated[int | None, typer.Option(help="This step, and not the newest.")] = None,
    as_json: Json = False,
) -> None:
    """Show for each table how much a checkpoint changed, and what restoring it would read.

    Example: `deltadeck inspect s3://bucket/run --step 5000`
    """
    report = with_catalog(open_store(uri), lambda catalog: _report(catalog, step))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
    else:
        _print_table(report)


def _report(catalog: Catalog, step: int | None) -> Report:
    checkpoint = catalog.find(step)
    manifest = catalog.manifest(checkpoint.point)
    held: dict[str, list[Shard]] = defaultdict(list)
    for state in manifest.ranks:
        for shard in state.shards:
            held[shard.name].append(shard)
    tables = [_table(shards, checkpoint.point) for shards in held.values()]
    return Report(
        checkpoint.step,
        len(manifest.ranks),
        checkpoint.size,
        sum(table.restore_bytes for table in tables),
        len(manifest.objects()),
        sorted(tables, key=lambda table: -table.bytes),
    )


def _table(shards: list[Shard], point: Point) -> TableReport:
    first, stored = shards[0], [shard for shard in shards if not shard.copy_of]
    newest = [(s, c) for s in stored for c in s.chunks if keys.point_of(c.object) == point]
    folded = any(keys.is_merged(chunk.object) for _, chunk in newest)
    return TableReport(
        first.name,
        first.dtype,
        first.shape,
        len(stored),
        sum(shard.box.size for shard in stored),
        None if folded else sum(chunk.count * shard.box.width for shard, chunk in newest),
        sum(layers.stored_size(shard.box, shard.chunks) for shard in stored),
        max((len(layers.deltas(shard)) for shard in stored), default=0),
        first.copy_of[1] if first.copy_of and not stored else None,
    )


def _print_table(report: Report) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = ("SHAPE", "SIZE", "CHANGED", "DELTAS", "RESTORE READS")
    columns = (Column(name, justify="right", no_wrap=True) for name in numbers)
    table = Table(Column("TABLE", overflow="fold"), *columns, box=None, pad_edge=False)
    for row in report.tables:
        shape, changed = " x ".join(f"{n:,}" for n in row.shape) or "scalar", row.changed_bytes
        if row.same_as:
            table.add_row(f"{row.name} = {row.same_as}", shape)
            continue
        share = "merged" if changed is None else f"{changed / max(row.bytes, 1):.1%}"
        size, reads = format_size(row.bytes), format_size(row.restore_bytes)
        table.add_row(row.name, shape, size, share, str(row.deltas), reads)
    # Names are the user's text, never markup.
    Console(markup=False, emoji=False, highlight=False).print(table)
    print(
        f"step {report.step}, {report.ranks} rank(s): a restore reads"
        f" {format_size(report.restore_bytes)} from {report.restore_objects:,} object(s),"
        f" {report.restore_bytes / max(report.model_bytes, 1):.2f} times the state's size"
    )
