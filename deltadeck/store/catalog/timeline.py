"""Becoming a store's writer, committing to it, and learning that another has taken over."""

import secrets
from contextlib import suppress
from dataclasses import dataclass
from types import EllipsisType

from msgspec.structs import replace

from deltadeck.errors import Damaged, NoCheckpoint, StateError, StoreError, Superseded
from deltadeck.log import log
from deltadeck.store.backends.interface import Missing, Store
from deltadeck.store.backends.probe import PROBE
from deltadeck.store.catalog import ledgers, roots
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.catalog.commits import CommitEncoder
from deltadeck.store.catalog.manifest import Manifest
from deltadeck.store.format import keys, ledger, records
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import Ledger, Timeline
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint, Commit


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
    assumed: Point | EllipsisType | None = ...,
) -> Claim:
    """Start a timeline at `fork`. From now on every older writer is superseded.

    `assumed` is the newest checkpoint that the restore saw, or None if that saw an empty store.
    """

    def check(catalog: Catalog) -> None:
        if assumed is None and catalog.head:
            raise StateError(
                f"{store.uri} was empty when this trainer restored, and now holds step"
                f" {catalog.find().step}; start again to go on from there, or use another store"
            )

    def start(catalog: Catalog) -> tuple[Timeline | None, Catalog]:
        check(catalog)
        old = catalog.ledger
        if old.timelines and old.timelines[-1].number >= number:
            return None, catalog  # A later trainer has started already, so this one is superseded.
        line = Timeline(
            number, ranks, fork, [rollback] if rollback else [], pin=_pin(catalog, fork)
        )
        timelines = [*_ended(catalog), line]
        run, policy = old.run or secrets.token_hex(16), retention or old.retention
        new = replace(old, run=run, timelines=timelines, retention=policy)
        return (
            (line, catalog) if ledgers.append(store, catalog.found, new) else start(Catalog(store))
        )

    catalog = Catalog(store)
    check(catalog)
    # First the older writers are shut out. So all that they acknowledged is there to be found.
    number, stamp = _shut_out(catalog, ranks)
    line, catalog = with_catalog(store, start)
    if assumed not in (..., catalog.head):
        log.warning(
            "another trainer has stored checkpoints in %s since this one restored. It is stopped,"
            " and `deltadeck ls --all` shows them for a week",
            store.uri,
        )
    first = Point(number, fork.seq + 1 if fork else 1)
    return Claim(first, _readable(store, line.pin) if line else None, stamp)


def upgrade(store: Store) -> None:
    """Convert a store of format 1, and shut out the trainers and merges of its release."""
    while (catalog := Catalog(store)).found.legacy:
        _shut_out(catalog, 1)
        found = Catalog(store).found
        if found.legacy:
            ledgers.append(store, found, found.ledger)


def commit(
    store: Store,
    point: Point,
    rank: int,
    record: bytes,
    stamp: bytes,
    encoder: CommitEncoder | None = None,
) -> int:
    """Store a rank's commit, and return its bytes. It is acknowledged only if this returns."""
    key, encoder = keys.commit(point, rank), encoder or CommitEncoder()
    ranks = _standing_claim(store, point.timeline, stamp).ranks
    draft, follows = (
        records.decode(store.uri, key, record, Commit),
        encoder.follows(stamp, point, rank),
    )
    index, size = encoder.encode(store, stamp, point, rank, draft)
    assert index.totals
    totals = replace(index.totals, written=index.totals.written + size)
    data = records.encode(key, replace(index, totals=totals), compress=True)
    # If it is there in other bytes, the sidecar before this one wrote it and was killed.
    created = store.create(key, data)
    # In this order, since merges delete old claims from the oldest on.
    if store.exists(keys.timeline(point.timeline + 1)):
        raise superseded(store.uri)
    _standing_claim(store, point.timeline, stamp)
    if ranks == 1:
        roots.publish(store, point, replace(totals, written=totals.written + len(data)))
    # A commit that is replayed after its merge is garbage, and so are the schemas that it names.
    encoder.settle(created and (follows or ledgers.find(store).ledger.frontier < point))
    return size + len(data)


def superseded(uri: str) -> Superseded:
    return Superseded(
        f"another trainer has taken over {uri}; stop this one, or give it a store of its own"
    )


def _shut_out(catalog: Catalog, ranks: int) -> tuple[int, bytes]:
    """Claim the next timeline's number. Returns that, and the stamp of the claim."""
    store, found = catalog.store, catalog.found
    while found.legacy and not found.fenced:
        # Format 1's merges and new trainers cannot read this, so they stop.
        ledgers.append(store, found, Ledger(upgrading=True))
        found = Catalog(store).found
    listed = filter(None, map(keys.TIMELINE.fullmatch, found.listing))
    numbers = [
        *(int(match["timeline"]) for match in listed),
        *(t.number for t in found.ledger.timelines),
    ]
    number = max(numbers, default=0)
    while keys.TIMELINE.fullmatch(key := keys.timeline(number := number + 1)):
        record = records.encode(key, ledger.Claim(secrets.token_hex(16), ranks))
        if store.create(key, record):
            return number, records.stamp_of(record)
    raise Damaged(f"{store.uri} has used up its timeline numbers; use another store")


def _ended(catalog: Catalog) -> list[Timeline]:
    """The ledger's timelines that stored something, with the newest ended where it stands."""
    ended = (
        t if t.last is not None else replace(t, last=catalog.end) for t in catalog.ledger.timelines
    )
    return [t for t in ended if t.format != records.FORMAT_VERSION or (t.last or 0) >= t.first_seq]


def _pin(catalog: Catalog, fork: Point | None) -> Checkpoint | None:
    with suppress(NoCheckpoint):
        return catalog.checkpoint(fork) if fork else None
    return None


def _readable(store: Store, pin: Checkpoint | None) -> Manifest | None:
    """The pinned checkpoint with its layout, which is thus read once and not by every rank."""
    manifest = Manifest(store, pin) if pin else None
    with suppress(Damaged):
        return manifest if manifest and manifest.layout else None
    return None


def _standing_claim(store: Store, timeline: int, stamp: bytes) -> ledger.Claim:
    """A writer's claim, unless a merge has deleted it or the store has been made anew."""
    key = keys.timeline(timeline)
    try:
        data = store.get(key, records.MAX_RECORD_BYTES)
    except Missing:
        if not store.exists(PROBE):
            raise StoreError(
                f"{store.uri} has lost this run's earlier checkpoints; start it again"
            ) from None
        raise superseded(store.uri) from None
    record = records.decode(store.uri, key, data, ledger.Claim)
    if records.stamp_of(data) != stamp:
        raise superseded(store.uri)
    return record
