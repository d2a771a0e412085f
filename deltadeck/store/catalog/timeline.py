"""Becoming a store's writer, committing to it, and learning that another has taken over."""

import secrets
from dataclasses import dataclass

from deltadeck.errors import Damaged, NoCheckpoint, StoreError, Superseded
from deltadeck.store.backends.interface import Missing, Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys, layers, records
from deltadeck.store.format.keys import Point
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Manifest, Timeline


def probe(store: Store) -> None:
    """Fail now if the store cannot be written, or if two writers could both claim it."""
    store.prepare()
    if all(store.create(keys.PROBE, secrets.token_bytes(16)) for _ in range(2)):
        raise StoreError(
            f"{store.uri} ignores conditional writes (If-None-Match), which keep two writers"
            " apart; use a store that honours them"
        )


@dataclass(frozen=True)
class Claim:
    first: Point
    """Where the timeline's first checkpoint goes."""
    inherited: Manifest | None
    """The forked checkpoint, if its objects are sure to stay."""
    stamp: bytes
    """Tells the timeline from one of the same number, in a store that was emptied meanwhile."""


def claim(
    store: Store,
    fork: Point | None,
    ranks: int,
    retention: Retention | None = None,
    rollback: tuple[str, int] | None = None,
) -> Claim:
    """Start a timeline at `fork`. From now on every older writer is superseded."""

    def forked(catalog: Catalog) -> tuple[Catalog, Manifest | None]:
        try:
            return catalog, catalog.manifest(fork) if fork else None
        except NoCheckpoint:
            return catalog, None

    taken = 0
    while True:
        catalog, manifest = with_catalog(store, forked)
        parent = catalog.timeline(fork.timeline) if fork else None
        pins = layers.objects_of(manifest) if manifest else set()
        timeline = Timeline(
            nonce=secrets.token_hex(16),
            ranks=ranks,
            ancestors=[*parent.ancestors, fork] if parent and fork else [],
            pins=sorted(pins),
            rollbacks=(parent.rollbacks if parent else []) + ([rollback] if rollback else []),
            retention=retention,
        )
        number = max(catalog.timelines, default=0) + 1
        key = keys.timeline(number)
        if not keys.TIMELINE.fullmatch(key):
            raise Damaged(f"{store.uri} has used up its timeline numbers; use another store")
        if number == taken:
            raise StoreError(f"{store.uri} holds {key} but does not list it; try again")
        record = records.encode(key, timeline)
        if records.publish(store, key, record):
            break
        taken = number
    # A merge publishes, then looks for pins, then deletes. So either it sees ours, or we see
    # here that it has given the objects up.
    _, now = with_catalog(store, forked, catalog)
    safe = now is not None and pins <= layers.objects_of(now)
    first = Point(number, timeline.first_seq)
    return Claim(first, manifest if safe else None, records.stamp_of(record))


def commit(store: Store, point: Point, rank: int, record: bytes, stamp: bytes) -> None:
    """Write a rank's commit. It counts as acknowledged only if this returns."""
    successor = keys.timeline(point.timeline + 1)
    if (
        not _stands(store, keys.timeline(point.timeline), stamp)
        or store.exists(successor)
        or not records.publish(store, keys.commit(point, rank), record)
        or store.exists(successor)
    ):
        raise superseded(store.uri)


def _stands(store: Store, key: str, stamp: bytes) -> bool:
    """False if the store has been emptied, and a new run has started in it."""
    try:
        if records.fetch_stamp(store, key) == stamp:
            return True
        records.fetch(store, key, Timeline)  # Damage is reported as such.
    except Missing:
        if store.exists(key + keys.SEEN) or not store.exists(keys.PROBE):
            raise StoreError(
                f"{store.uri} has lost this run's earlier checkpoints; start it again"
            ) from None
    return False


def superseded(uri: str) -> Superseded:
    return Superseded(
        f"another trainer has taken over {uri}; stop this one, or give it a store of its own"
    )
