"""The last step of a merge: the next ledger, which makes its work count."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.log import log
from deltadeck.merge import collection, retention
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import keys, records
from deltadeck.store.format.keys import Point
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint, Ledger, Manifest


@dataclass(frozen=True)
class Verdict:
    """The next ledger, but for its manifests and garbage, and the checkpoints that it drops."""

    ledger: Ledger
    dropped: list[Checkpoint]


def judge(catalog: Catalog, frontier: Point, policy: Retention | None, drop: bool) -> Verdict:
    """Apply retention up to `frontier`. With no policy given, the run's own applies."""
    old, line = catalog.ledger, catalog.timeline(frontier.timeline)

    def in_lineage(point: Point) -> bool:
        return point <= frontier and (
            point.timeline == frontier.timeline or line.descends_from(point)
        )

    newer = sorted(n for n in catalog.timelines if old.frontier.timeline < n <= frontier.timeline)
    stated = [old.retention, *(catalog.timeline(n).retention for n in newer), policy]
    policy = [candidate for candidate in stated if candidate][-1]
    listed = catalog.those(lambda p: in_lineage(p) or (p <= frontier and _readable(catalog, p)))
    lineage = [c.point for c in listed if in_lineage(c.point)]
    nans = retention.last_before_nans(old.nans, catalog.nans, lineage, in_lineage)
    kept = retention.retained(listed, in_lineage, policy, nans) if drop else listed
    stay = {checkpoint.point for checkpoint in kept}
    return Verdict(Ledger(frontier, kept, policy, nans), [c for c in listed if c.point not in stay])


def _readable(catalog: Catalog, point: Point) -> bool:
    """A run that went back to get past a damaged record must not lose its merges to that."""
    try:
        catalog.manifest(point)
    except Damaged as damage:
        log.warning("unlisting a checkpoint that a rollback left behind: %s", damage)
        return False
    return True


def settle(catalog: Catalog, ledger: Ledger, merged: Manifest | None) -> bool:
    """Publish a ledger, with `merged` for its frontier. False if nothing is new, or too late."""
    store, version, old = catalog.store, catalog.version + 1, catalog.ledger
    checkpoints = []

    def with_manifest(checkpoint: Checkpoint) -> tuple[Checkpoint, Manifest]:
        manifest = merged if checkpoint.point == ledger.frontier else None
        if manifest or not checkpoint.manifest:
            manifest = manifest or catalog.manifest(checkpoint.point)
            key = keys.merged(checkpoint.point, version)
            store.put(key, records.encode(key, manifest))
            checkpoint = replace(checkpoint, manifest=key)
        checkpoints.append(checkpoint)
        return checkpoint, manifest or catalog.manifest(checkpoint.point)

    needed = collection.roots(catalog, ledger.frontier, map(with_manifest, ledger.checkpoints))
    ledger = replace(ledger, checkpoints=checkpoints)
    present, now = collection.all_keys(store), time.time()

    def garbage(version: int) -> dict[str, float]:
        return {
            key: old.garbage.get(key, now)
            for key in present
            if collection.is_garbage(key, ledger.frontier, version, needed)
        }

    if ledger == replace(old, garbage={}) and garbage(version - 1).keys() <= old.garbage.keys():
        return False
    key = keys.ledger(version)
    return records.publish(
        store, key, records.encode(key, replace(ledger, garbage=garbage(version)))
    )
