"""Finds what nothing needs, and deletes it: once readers have had their time, or it is too much."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, compress

import msgspec
import numpy as np
from more_itertools import chunked, constrained_batches

from deltadeck.errors import Damaged
from deltadeck.merge import usage
from deltadeck.merge.usage import Words
from deltadeck.store.backends.interface import FOLDERS, Store
from deltadeck.store.catalog import readers
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys, records
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import Garbage

GARBAGE_STATES = 2.5
"""Garbage beyond this many times the state's size is deleted at once, unless a reader holds it."""
_GARBAGE_MERGES = 32
"""So is garbage that is this many merges old, whatever the clocks say."""
_LIST_NAMES = 20_000


class GarbageList(msgspec.Struct, frozen=True):
    names: list[str]


def is_settled(key: str, frontier: Point, version: int, ledger: int) -> bool:
    """Whether a key is ours, and is garbage unless the checkpoints up to the frontier use it.

    `version` is the merge that set the frontier, and `ledger` the number of an existing ledger.
    """
    stem = keys.stem(key)
    for pattern in (keys.OBJECT, keys.COMMIT, keys.SCHEMA, keys.INDEX, keys.SUMMARY, keys.MERGE):
        if match := pattern.fullmatch(stem):
            made_by = match.groupdict().get("version")
            return int(made_by) <= version if made_by else keys.point_in(match) <= frontier
    if key in (stem, stem + keys.SEEN):
        return False
    match = keys.LEDGER.fullmatch(stem)  # What follows is about writes that never finished.
    return int(match["number"]) < ledger if match else _is_spent(stem, frontier, version)


def list_garbage(
    catalog: Catalog, frontier: Point, needed: Words, list_bytes: int
) -> tuple[list[Garbage], int]:
    """For the next merge: store lists of what it leaves unused, the last merge's lists included.

    Also returns the bytes of the objects that are `needed`, which holds their hashes, sorted.
    """
    store, version, stored = catalog.store, catalog.version + 1, 0
    lists = [entry for entry in catalog.ledger.garbage if store.exists(entry.key)]
    named = np.sort(usage.hashes(name for entry in lists for name in _names(store, entry)))

    def unused() -> Iterator[tuple[str, int]]:
        nonlocal stored
        for batch in chunked(chain.from_iterable(map(store.entries, FOLDERS)), _LIST_NAMES):
            hashes = usage.hashes(key for key, _ in batch)
            used = usage.among(needed, hashes)
            stored += sum(size for _, size in compress(batch, used))
            for key, size in compress(batch, ~(used | usage.among(named, hashes))):
                if is_settled(key, frontier, version, catalog.found.number):
                    yield key, size

    for batch in constrained_batches(
        unused(), list_bytes, _LIST_NAMES, lambda e: e[1], strict=False
    ):
        key, names = keys.garbage(version), [name for name, _ in batch]
        records.save(store, key, GarbageList(names))
        lists.append(Garbage(key, version, time.time(), sum(size for _, size in batch)))
    return lists, stored


def collect(store: Store, grace: float, spare_readers: bool = True) -> tuple[int, float | None]:
    """Delete the garbage that is due. Returns how many objects, and when the rest will be due."""
    return with_catalog(store, lambda catalog: _collect(catalog, grace, spare_readers))


def due(
    lists: Sequence[Garbage], version: int, state_bytes: int, grace: float, now: float
) -> list[Garbage]:
    """Of the lists that are left, oldest first, those whose objects are to be deleted now."""
    chosen, left = [], sum(entry.size for entry in lists)
    for entry in lists:
        old = not grace or entry.since + grace <= now or version - entry.version >= _GARBAGE_MERGES
        if old or left > GARBAGE_STATES * state_bytes:
            chosen.append(entry)
            left -= entry.size
    return chosen


def _collect(catalog: Catalog, grace: float, spare_readers: bool) -> tuple[int, float | None]:
    store, ledger, listing, now = catalog.store, catalog.ledger, catalog.found.listing, time.time()
    if not ledger.history or catalog.found.legacy:
        return 0, None
    markers = list(filter(None, map(keys.READER.fullmatch, listing)))
    holds = [m for m in markers if 0 < int(m["expiry"]) - now <= 2 * readers.HOLD_SECONDS]
    left = [entry for entry in ledger.garbage if entry.key in listing]
    state_bytes, deleted = catalog.checkpoint(ledger.frontier).size, 0
    for entry in due(left, ledger.version, state_bytes, grace, now):
        # A reader may need what was there at its checkpoint, and was no garbage when it began.
        held = [
            keys.point_in(m) for m in holds if spare_readers and int(m["version"]) < entry.version
        ]
        names = _names(store, entry)
        ours = [
            n for n in names if is_settled(n, ledger.frontier, ledger.version, catalog.found.number)
        ]
        doomed = [name for name in ours if not (held and _written_by(name, max(held)))]
        store.delete(doomed)
        deleted += len(doomed)
        if len(doomed) == len(ours):
            store.delete([entry.key])
            left.remove(entry)
    in_use = {entry.key for entry in ledger.garbage}
    spent = {
        k
        for k in listing - in_use
        if _is_spent(k.removesuffix(keys.SEEN), ledger.frontier, ledger.version)
    }
    claims = sorted((key for key in spent if keys.TIMELINE.match(key)), key=keys.stem)
    for key in claims:  # From the oldest on: a writer that finds no later claim must miss its own.
        store.delete([key])
    store.delete([*spent.difference(claims), *(m[0] for m in markers if m not in holds)])
    return deleted, max((max(entry.since + grace, now + 60) for entry in left), default=None)


def _is_spent(key: str, frontier: Point, version: int) -> bool:
    """Whether a key of the catalog is one that merges up to this one have taken the place of."""
    if match := keys.ROOT.fullmatch(key) or keys.VALUES.fullmatch(key):
        return keys.point_in(match) <= frontier
    if match := keys.TIMELINE.fullmatch(key):
        return int(match["timeline"]) < frontier.timeline
    match = keys.GARBAGE.fullmatch(key)
    return match is not None and int(match["version"]) <= version


def _written_by(key: str, point: Point) -> bool:
    patterns: list[re.Pattern[str]] = [keys.OBJECT, keys.COMMIT, keys.SCHEMA, keys.INDEX]
    return any(keys.point_in(m) <= point for p in patterns if (m := p.fullmatch(key)))


def _names(store: Store, entry: Garbage) -> list[str]:
    """If a list is damaged, the next merge finds its objects again."""
    with suppress(Damaged):
        return records.fetch(store, entry.key, GarbageList).names
    return []
