"""Finding what nothing needs, and deleting it once its grace period is over."""

import time
from collections.abc import Iterable

from deltadeck.store.backends.interface import FOLDERS, Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys, layers
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint, Manifest

_RECORD_GRACE_SECONDS = 30.0
"""Records are read right after a listing, and every listing is slower for them."""


def all_keys(store: Store) -> set[str]:
    return {key for folder in FOLDERS for key in store.list(folder)}


def roots(
    catalog: Catalog, frontier: Point, listed: Iterable[tuple[Checkpoint, Manifest]]
) -> set[str]:
    """The objects of the listed checkpoints, and those that a newer timeline builds on."""
    needed: set[str] = set()
    for checkpoint, manifest in listed:
        needed |= layers.objects_of(manifest) | {checkpoint.manifest or ""}
    for number in catalog.timelines:
        if number > frontier.timeline:
            needed.update(catalog.timeline(number).pins)
    return needed


def is_garbage(key: str, frontier: Point, version: int, needed: set[str]) -> bool:
    """Whether a key is ours and of no use under a ledger of this frontier and version."""
    stem = keys.stem(key)
    if match := keys.OBJECT.fullmatch(stem):
        merged = match["version"]
        settled = int(merged) <= version if merged else keys.point_in(match) <= frontier
        return settled and key not in needed
    if match := keys.COMMIT.fullmatch(stem) or keys.NAN.fullmatch(stem):
        return keys.point_in(match) <= frontier
    if match := keys.MERGE.fullmatch(stem):
        return int(match["version"]) <= version
    if (match := keys.LEDGER.fullmatch(stem)) and int(match["version"]) < version:
        return True
    ours = match or keys.TIMELINE.fullmatch(stem) or stem == keys.PROBE
    return bool(ours) and key not in (stem, stem + keys.SEEN)


def collect(store: Store, grace: float) -> tuple[int, float | None]:
    """Delete ripe garbage. Returns how many objects, and when the rest will be ripe."""

    def condemned(catalog: Catalog) -> dict[str, float]:
        # The roots are read again: a trainer may have forked since the garbage was named.
        ledger = catalog.ledger
        listed = ((c, catalog.manifest(c.point)) for c in ledger.checkpoints)
        needed = roots(catalog, ledger.frontier, listed)
        return {
            key: ledger.garbage[key]
            + (grace if key.startswith(keys.OBJECTS) else min(grace, _RECORD_GRACE_SECONDS))
            for key in ledger.garbage.keys() & all_keys(store)
            if is_garbage(key, ledger.frontier, catalog.version, needed)
        }

    ripe_at, now = with_catalog(store, condemned), time.time()
    ripe = [key for key, moment in ripe_at.items() if moment <= now or not grace]
    store.delete(ripe)
    return len(ripe), max(ripe_at.values()) if len(ripe) < len(ripe_at) else None
