"""Which checkpoints stay listed."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from deltadeck.store.format.keys import Point
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint

ABANDONED_SECONDS = 7 * 86400
Nans = Mapping[str, tuple[Point, Point]]


def last_before_nans(
    known: Nans,
    marks: Iterable[tuple[Point, str]],
    lineage: Sequence[Point],
    in_lineage: Callable[[Point], bool],
) -> dict[str, tuple[Point, Point]]:
    """For each table, the checkpoint before its first NaN in this lineage, and that one."""
    nans = {table: pair for table, pair in known.items() if in_lineage(pair[1])}
    for point, table in sorted(marks):
        if table not in nans and in_lineage(point):
            nans[table] = max((p for p in lineage if p < point), default=Point(0, 0)), point
    return nans


def retained(
    checkpoints: Sequence[Checkpoint],
    in_lineage: Callable[[Point], bool],
    policy: Retention,
    nans: Nans,
) -> list[Checkpoint]:
    """Of all listed checkpoints, oldest first and ending in the head, those that stay.

    Ages count back from the head, so a run that is paused loses nothing by waiting.
    """
    now = checkpoints[-1].time
    lineage = [c for c in checkpoints if in_lineage(c.point)]
    by_step = {c.step: c.point for c in lineage}
    stay = {c.point for c in checkpoints if c.keep} | {before for before, _ in nans.values()}
    stay.update(sorted(by_step.values())[-policy.keep_last :])
    for period, age in policy.tiers():
        # The first of each period, since a later merge will not find an earlier one.
        young = [c for c in reversed(lineage) if now - c.time <= age]
        stay.update({c.time // period if period else c.point: c.point for c in young}.values())

    heads = {c.point.timeline: c.point for c in checkpoints}
    kept = []
    for checkpoint in checkpoints:
        point = checkpoint.point
        since = None if in_lineage(point) else checkpoint.abandoned or now
        undoable = since and heads[point.timeline] == point and now - since <= ABANDONED_SECONDS
        if undoable or point in stay:
            kept.append(replace(checkpoint, abandoned=since))
    return kept
