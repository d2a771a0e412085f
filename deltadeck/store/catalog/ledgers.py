"""Finds a store's newest ledger, and creates the next.

Old ledgers are deleted strictly from the oldest on. So a ledger that is still there, and has no
successor, is the newest: two requests show that, and no listing.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from deltadeck.errors import Damaged, StoreError
from deltadeck.store.backends.interface import Missing, Store
from deltadeck.store.format import format1, keys, records
from deltadeck.store.format.ledger import History, Latest, Ledger

KEPT_LEDGERS = 8


class Newest(NamedTuple):
    """The newest ledger, as it was found. A store that has none has number 0."""

    number: int
    stamp: bytes
    ledger: Ledger
    listing: set[str]
    """The catalog's keys."""
    legacy: bool = False
    """Whether the store is of format 1, and `ledger` only a view of it."""
    fenced: bool = False
    """Whether such a store's conversion has begun."""


def find(store: Store, least: int = 0) -> Newest:
    """The newest ledger that a listing shows, or that of number `least` if that is newer."""
    listing, failed = store.list(keys.CATALOG), 0
    while True:
        number = max(least, *_numbers(listing), 0) or _hint(store)
        try:
            return _read(store, number, listing)
        except Missing:
            if number == failed:
                raise
            failed, least, listing = number, _hint(store), store.list(keys.CATALOG)


def successor(store: Store, found: Newest) -> int | None:
    """None if a ledger is still the newest. Else the `least` with which to find that."""
    if store.exists(keys.ledger(found.number + 1)):
        return found.number + 1
    return None if _stands(store, found) else 0


def history(store: Store, found: Newest) -> History:
    key = found.ledger.history
    if key is None:
        return History()
    if keys.LEDGER.fullmatch(key):
        return format1.history(store, key, found.ledger.timelines)
    if not keys.SUMMARY.fullmatch(key):
        raise Damaged(f"{store.uri}/{keys.ledger(found.number)} names an impossible history")
    return records.fetch(store, key, History)


def append(store: Store, found: Newest, ledger: Ledger) -> bool:
    """Create the ledger after `found`. If this returns False, find the newest and think again."""
    key = keys.ledger(found.number + 1)
    # Creating it also succeeds if it has come and gone, but then the one before is gone too.
    if not (store.create(key, records.encode(key, ledger)) and _stands(store, found)):
        return False
    store.put(key + keys.SEEN, b"")
    if len(_numbers(found.listing)) >= 2 * KEPT_LEDGERS:
        prune(store, found, KEPT_LEDGERS)
    return True


def prune(store: Store, found: Newest, kept: int) -> None:
    """Delete all but the newest ledgers, unless one of format 1 still serves as the history."""
    old = sorted(number for number in _numbers(found.listing) if number <= found.number - kept)
    if old and not (found.legacy or keys.LEDGER.fullmatch(found.ledger.history or "")):
        store.put(keys.LATEST, records.encode(keys.LATEST, Latest(found.number)))
        for number in old:
            store.delete([keys.ledger(number) + keys.SEEN])
            store.delete([keys.ledger(number)])


def _numbers(listing: Collection[str]) -> set[int]:
    # A witness stands for its ledger: if that is lost, reading it fails, as it should.
    matches = (keys.LEDGER.fullmatch(key.removesuffix(keys.SEEN)) for key in listing)
    return {int(match["number"]) for match in matches if match}


def _hint(store: Store) -> int:
    with suppress(Missing):
        return records.fetch(store, keys.LATEST, Latest).number
    return 0


def _stands(store: Store, found: Newest) -> bool:
    if not found.number:
        return not store.exists(keys.LATEST)
    with suppress(Missing):
        return records.fetch_stamp(store, keys.ledger(found.number)) == found.stamp
    return False


def _read(store: Store, number: int, listing: set[str]) -> Newest:
    if not number:
        return _without_ledger(store, listing)
    key = keys.ledger(number)
    data = store.get(key, records.MAX_RECORD_BYTES)
    stamp = records.stamp_of(data)
    if records.unpack(store.uri, key, data)[0] == format1.VERSION:
        return Newest(number, stamp, format1.ledger(store, number, listing), listing, True)
    ledger = records.decode(store.uri, key, data, Ledger)
    if ledger.upgrading:
        return Newest(
            number, stamp, format1.ledger(store, number - 1, listing), listing, True, True
        )
    return Newest(number, stamp, ledger, listing)


def _without_ledger(store: Store, listing: set[str]) -> Newest:
    witness = keys.timeline(1) + keys.SEEN
    if witness not in listing and store.exists(witness):
        listing = store.list(keys.CATALOG)
        if witness not in listing:  # Format 1's commits can be found only by listing.
            raise StoreError(f"{store.uri} holds {witness} but does not list it yet; try again")
    if format1.is_used(listing):
        return Newest(0, b"", format1.ledger(store, 0, listing), listing, True)
    return Newest(0, b"", Ledger(), listing)
