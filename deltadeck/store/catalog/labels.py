"""Tags, metrics, keeps, releases and followers' places: small changes to the ledger.

A merge changes the ledger too. Whichever comes second thinks again, so a change either holds its
checkpoint or fails with `NoCheckpoint`.
"""

import re
import secrets
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from deltadeck.errors import ConfigError, StoreError
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog import ledgers
from deltadeck.store.catalog.catalog import BEST, Catalog, with_catalog
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import NOWHERE, Edit, Follower, Ledger

Step = int | str | None
_NAME = re.compile(r"\w[\w.+/:@-]{0,127}")


def tag(store: Store, name: str, step: Step) -> None:
    check_name(name, "tag")
    if name == BEST or name.isdigit():
        raise ConfigError(f'a tag cannot be {name!r}: a number means a step, and "best" the best')
    _update(store, lambda c: replace(c.ledger, tags=c.tags | {name: c.find(step).point}))


def untag(store: Store, name: str) -> None:
    def change(catalog: Catalog) -> Ledger:
        return replace(catalog.ledger, tags={k: v for k, v in catalog.tags.items() if k != name})

    _update(store, change)


def edit(
    store: Store, step: Step, keep: bool | None = None, metrics: Mapping[str, float] = {}
) -> None:
    """Keep or release a checkpoint, or add to its metrics."""

    def change(catalog: Catalog) -> Ledger:
        found, edits = catalog.find(step), {edit.point: edit for edit in catalog.ledger.edits}
        points = {found.point}
        if keep is False:  # A step that was saved twice is kept if either save is.
            lineage = catalog.lineage_of(found.point)
            points.update(
                c.point for c in catalog.those(lineage.__contains__) if c.step == found.step
            )
        for point in points:
            old = edits.get(point, Edit(point))
            edits[point] = Edit(
                point, old.keep if keep is None else keep, {**old.metrics, **metrics}
            )
        return replace(catalog.ledger, edits=list(edits.values()))

    _update(store, change)


def follow(store: Store, name: str, place: Point | None, seconds: float) -> Catalog:
    """Move a follower to `place`, or leave it, and hold the later checkpoints for so many seconds.

    Returns the catalog that the hold was made on: what that lists after the place is held.
    """
    check_name(name, "follower")

    def change(catalog: Catalog) -> Ledger:
        followers = catalog.ledger.followers
        old = followers[name].place if name in followers else NOWHERE
        follower = Follower(place or old, time.time() + seconds)
        return replace(catalog.ledger, followers=followers | {name: follower})

    return _update(store, change)


def check_name(name: str, kind: str) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"a {kind}'s name cannot be {name!r}; use up to 128 letters, digits and . _ - + / : @"
        )


def require_format_2(catalog: Catalog) -> None:
    if catalog.found.legacy:
        raise StoreError(
            f"{catalog.store.uri} is of format 1, and a run of the earlier release may still be"
            " writing it. Once that has ended, start a trainer of this release on it, or run"
            " `deltadeck merge --upgrade`"
        )


def _update(store: Store, change: Callable[[Catalog], Ledger]) -> Catalog:
    def attempt(catalog: Catalog) -> Catalog | None:
        require_format_2(catalog)
        new = change(catalog)
        if new == catalog.ledger:
            return catalog
        store.prepare()
        new = replace(new, run=new.run or secrets.token_hex(16))
        return catalog if ledgers.append(store, catalog.found, new) else None

    while (catalog := with_catalog(store, attempt)) is None:
        pass
    return catalog
