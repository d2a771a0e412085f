"""Which checkpoints stay listed."""

import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.log import log
from deltadeck.store.catalog.catalog import Catalog, one_for_each_step
from deltadeck.store.catalog.indexes import Chain, IndexReader
from deltadeck.store.format.keys import Point
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint

ABANDONED_SECONDS = 7 * 86400
_PAUSE_SECONDS = 3600


class Verdict(NamedTuple):
    kept: list[Checkpoint]
    dropped: list[Checkpoint]


def apply_retention(catalog: Catalog, frontier: Point, drop: bool) -> Verdict:
    """Decide on the checkpoints up to `frontier`. Unless `drop`, all that can be read stay."""
    lineage, ledger = catalog.lineage_of(frontier), catalog.ledger
    held = set(catalog.tags.values())
    listed = catalog.those(
        lambda p: p in lineage or (p <= frontier and (p in held or _readable(catalog, p)))
    )
    points = [checkpoint.point for checkpoint in listed if checkpoint.point in lineage]
    for onset in catalog.findings.onsets(lineage):
        held.update(points[: bisect_left(points, onset)][-1:])
    for follower in ledger.followers.values():
        if follower.expiry > time.time():
            held.update(point for point in points if point > follower.place)
    kept = retained(listed, lineage.__contains__, ledger.retention, held) if drop else listed
    stay = {checkpoint.point for checkpoint in kept}
    return Verdict(kept, [checkpoint for checkpoint in listed if checkpoint.point not in stay])


def retained(
    checkpoints: Sequence[Checkpoint],
    in_lineage: Callable[[Point], bool],
    policy: Retention,
    held: Collection[Point] = (),
) -> list[Checkpoint]:
    """Of all listed checkpoints, oldest first and ending in the head, those that stay.

    Ages count back from the head, so a run that is paused loses nothing by waiting.
    """
    lineage = [c for c in checkpoints if in_lineage(c.point)]
    steps = one_for_each_step(lineage)
    stay = {*held, *(c.point for c in checkpoints if c.keep)}
    stay.update(c.point for c in steps[-policy.keep_last :])
    # Not by `steps`: the save that has the metric must stay, if a later one of its step has none.
    for best in policy.ranked(steps)[: policy.keep_best]:
        stay.update(c.point for c in lineage if c.step == best.step)
    for period, age in policy.tiers():
        # The first of each period, since a later merge will not find an earlier one.
        young = _younger_than(age, lineage)
        stay.update({c.time // period if period else c.point: c.point for c in young}.values())

    now = min(checkpoint.time for checkpoint in lineage[-2:])  # One wrong clock ages nothing.
    heads = {c.point.timeline: c.point for c in checkpoints}
    kept = []
    for checkpoint in checkpoints:
        point = checkpoint.point
        since = None if in_lineage(point) else checkpoint.abandoned or lineage[-1].time
        undoable = since and heads[point.timeline] == point and now - since <= ABANDONED_SECONDS
        if undoable or point in stay:
            kept.append(replace(checkpoint, abandoned=since))
    return kept


def _younger_than(age: float, lineage: Sequence[Checkpoint]) -> Iterator[Checkpoint]:
    """The checkpoints up to an age, the newest first.

    The newest long gap does not count, nor does a step back in time. Either may be a pause or a
    wrong clock, and would otherwise take the whole history with it.
    """
    yield lineage[-1]
    elapsed, forgiven = 0.0, not age
    for later, earlier in pairwise(reversed(lineage)):
        gap = max(later.time - earlier.time, 0)
        if not forgiven and gap > max(age / 2, _PAUSE_SECONDS):
            gap, forgiven = 0, True
        elapsed += gap
        if elapsed > age or not age:
            return
        yield earlier


def _readable(catalog: Catalog, point: Point) -> bool:
    """A run that went back to get past a damaged record must not lose its merges to that."""
    reader = IndexReader(catalog.store)
    try:
        checkpoint = catalog.checkpoint(point)
        for rank in range(checkpoint.ranks if checkpoint.abandoned is None else 0):
            Chain(reader, rank).at(checkpoint)
    except Damaged as damage:
        if catalog.refreshed().version != catalog.version:
            raise  # Another merge has deleted it, so this one is too late.
        log.warning("unlisting a checkpoint that a rollback left behind: %s", damage)
        return False
    return True
