"""`deltadeck inspect`."""

import msgspec

from deltadeck.cli.options import Json, Step, Uri, parse_step
from deltadeck.cli.tables import print_table
from deltadeck.runs.report import Report, TableReport, report_on
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import with_catalog
from deltadeck.store.format import nodes
from deltadeck.units import format_size


def inspect(uri: Uri, step: Step = None, as_json: Json = False) -> None:
    """Show how much of each table a checkpoint wrote and why, and what restoring it would read.

    Example: `deltadeck inspect s3://bucket/run --step 5000`
    """
    report = with_catalog(open_store(uri), lambda catalog: report_on(catalog, parse_step(step)))
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
    else:
        _print(report)


def _print(report: Report) -> None:
    headings = ("TABLE", "SHAPE", "SIZE", "CHANGED", "DELTAS", "RESTORE READS")
    print_table(headings, map(_row, report.tables), text=("TABLE",))
    written = f"it wrote {format_size(report.written_bytes)}"
    if report.other_bytes is not None:
        written += (
            f": {format_size(report.written_bytes - report.other_bytes)} of these rows, and"
            f" {format_size(report.other_bytes)} of row ids, small Python values and metadata"
        )
    print(
        f"step {report.step}, {report.ranks} rank(s): a restore reads"
        f" {format_size(report.restore_bytes)} from {report.restore_objects:,} object(s),"
        f" {report.restore_bytes / max(report.model_bytes, 1):.2f} times the state's size"
    )
    print(written, *report.causes, sep="\n")


def _row(table: TableReport) -> list[str]:
    name, shape = table.label, " x ".join(f"{n:,}" for n in table.shape) or "scalar"
    if table.same_as:
        return [f"{name} = {table.same_as}", shape]
    if nodes.is_packed(table.name):
        shape = "Python value"
    changed = table.changed_bytes
    share = "unknown" if changed is None else f"{changed / max(table.bytes, 1):.1%}"
    size, reads = format_size(table.bytes), format_size(table.restore_bytes)
    return [name, shape, size, share, str(table.deltas), reads]
