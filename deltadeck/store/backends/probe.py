"""The start-up test of a store: a run must not learn hours later that it cannot be merged."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from deltadeck.errors import Damaged, StoreError
from deltadeck.store.backends.interface import Store

PROBE = "catalog/probe"
"""Stays in the store. Writers take its absence to mean that somebody has emptied the store."""

_RACERS = 4


def probe(store: Store) -> None:
    """Make each kind of request that a run needs, and fail if two writers could both win."""
    store.prepare()
    key = f"{PROBE}-{secrets.token_hex(8)}"
    try:
        _exercise(store, key)
    except Exception:
        with suppress(StoreError):
            store.delete([key])
        raise
    store.delete([key])
    store.put(PROBE, b"")


def _exercise(store: Store, key: str) -> None:
    # These two come first, and alone: a store that is out of reach fails one request, not five.
    next(store.entries("catalog"), None)
    if store.exists(key):
        raise StoreError(
            f"{store.uri} claims to hold an object that nobody wrote; check its address"
        )
    bids = [secrets.token_bytes(16) for _ in range(_RACERS)]
    with ThreadPoolExecutor(_RACERS, "deltadeck-probe") as pool:
        won = list(pool.map(lambda bid: store.create(key, bid), bids))
    if sum(won) > 1 or store.create(key, b"late"):
        raise StoreError(
            f"{store.uri} ignores conditional writes (If-None-Match), which keep two writers"
            " apart, or lets several win at once; use a store that honours them (Google's: by gs://)"
        )
    middle = bytearray(8)
    try:
        store.read(key, 4, [memoryview(middle)])
    except Damaged as error:
        raise StoreError(f"{store.uri} does not give back what was just written: {error}") from None
    if not any(won) or middle != bids[won.index(True)][4:12]:
        raise StoreError(f"{store.uri} does not give back what was just written; use another store")
