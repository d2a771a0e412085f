"""What one checkpoint wrote of each table, and what restoring it would read."""

from collections import Counter, defaultdict

import msgspec

from deltadeck.runs import causes
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import format1, layers, nodes
from deltadeck.store.format.records import Checkpoint, Shard


class TableReport(msgspec.Struct, frozen=True):
    name: str
    label: str
    """The name for people to read, in which optimizer state is named by its parameter."""
    dtype: str
    shape: tuple[int, ...]
    shards: int
    bytes: int
    changed_bytes: int | None
    """Of rows that this checkpoint wrote. None if a merge of format 1 has lost that figure."""
    restore_bytes: int
    deltas: int
    same_as: str | None
    parameter: str | None
    """For an optimizer's state, the parameter that it belongs to."""


class Report(msgspec.Struct, frozen=True):
    step: int
    ranks: int
    model_bytes: int
    written_bytes: int
    other_bytes: int | None
    """The part of `written_bytes` that is no table's rows."""
    restore_bytes: int
    restore_objects: int
    causes: list[str]
    """Why large tables changed almost whole."""
    tables: list[TableReport]


def report_on(catalog: Catalog, step: int | str | None) -> Report:
    checkpoint = catalog.find(step)
    manifest = catalog.manifest(checkpoint.point)
    held: dict[str, list[Shard]] = defaultdict(list)
    written: Counter[str] = Counter()
    for state in manifest.ranks:
        for number, shard in enumerate(state.shards):
            held[shard.name].append(shard)
            written[shard.name] += state.written.get(number, 0)
    optimizers = causes.Optimizers(map(nodes.decode, {state.tree for state in manifest.ranks}))
    lost = checkpoint.first > checkpoint.point.seq and format1.is_manifest(checkpoint.base or "")
    tables = [
        _table(shards, None if lost else written[name], optimizers) for name, shards in held.items()
    ]
    tables.sort(key=lambda table: -table.bytes)
    whole = [
        table.name
        for table in tables
        if causes.is_large_table(held[table.name][0])
        and causes.changes_whole(table.changed_bytes or 0, table.bytes)
    ]
    if whole and not _is_habit(catalog, checkpoint, sum(written[name] for name in whole)):
        whole = []
    return Report(
        step=checkpoint.step,
        ranks=checkpoint.ranks,
        model_bytes=checkpoint.size,
        written_bytes=checkpoint.written,
        other_bytes=None if lost else checkpoint.written - written.total(),
        restore_bytes=sum(table.restore_bytes for table in tables),
        restore_objects=len(manifest.objects()),
        causes=causes.explain(whole, [shards[0] for shards in held.values()], optimizers),
        tables=tables,
    )


def _is_habit(catalog: Catalog, checkpoint: Checkpoint, size: int) -> bool:
    """False for a checkpoint that wrote so much only as the first, or the first on new ranks."""
    lineage = catalog.lineage_of(checkpoint.point)
    earlier = [p for p in catalog.points() if p in lineage and p < checkpoint.point]
    if earlier:
        return causes.changes_whole(catalog.checkpoint(earlier[-1]).written, size)
    return checkpoint.point.seq > 1


def _table(shards: list[Shard], written: int | None, optimizers: causes.Optimizers) -> TableReport:
    first, stored = shards[0], [shard for shard in shards if not shard.copy_of]
    state = optimizers.state.get(first.name)
    return TableReport(
        name=first.name,
        label=str(state) if state else first.name.replace("." + nodes.PACKED, ""),
        dtype=first.dtype,
        shape=first.shape,
        shards=len(stored),
        bytes=sum(shard.box.size for shard in stored),
        changed_bytes=written,
        restore_bytes=sum(layers.stored_size(shard.box, shard.chunks) for shard in stored),
        deltas=max((len(layers.deltas(shard)) for shard in stored), default=0),
        same_as=first.copy_of[1] if first.copy_of and not stored else None,
        parameter=state.parameter if state else None,
    )
