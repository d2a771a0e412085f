"""A root has a checkpoint's totals, and says that every rank has committed it.

Anybody can work a root out from the commits. The sidecar of rank 0 stores it, so that nobody else
has to. A stored root is also the witness by which a lost commit is noticed.
"""

from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.indexes import in_parallel, read_commit, record_threads
from deltadeck.store.format import format1, keys, records
from deltadeck.store.format.index import Totals
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import Timeline


def read(store: Store, timeline: Timeline, point: Point) -> tuple[Totals, bool]:
    """A checkpoint's root, and whether it is stored."""
    if timeline.format != format1.VERSION:
        with suppress(Damaged):
            return records.fetch(store, keys.root(point), Totals), True

    def totals(rank: int) -> Totals:
        commit, size = read_commit(store, point, rank, timeline.format)
        if commit.totals is None:
            raise Damaged(f"{store.uri}/{keys.commit(point, rank)} has no totals")
        return replace(commit.totals, written=commit.totals.written + size)

    return _sum(in_parallel(record_threads(store), totals, range(timeline.ranks))), False


def publish(store: Store, point: Point, root: Totals) -> None:
    store.put(keys.root(point), records.encode(keys.root(point), root))


def end_of(store: Store, timeline: Timeline, known: int) -> tuple[int, int]:
    """Ask by name for the checkpoints after sequence number `known`.

    Returns the last that every rank has committed, and a rank that has not committed the next.
    """
    while True:
        point = Point(timeline.number, known + 1)
        if not store.exists(keys.root(point)):
            lacking = _lacking(store, point, timeline.ranks)
            if lacking is not None:
                return known, lacking
        known += 1


def _lacking(store: Store, point: Point, ranks: int) -> int | None:
    def committed(rank: int) -> bool:
        return store.exists(keys.commit(point, rank))

    if not committed(0):
        return 0
    others = in_parallel(record_threads(store), committed, range(1, ranks))
    return next((rank for rank, there in enumerate(others, 1) if not there), None)


def _sum(ranks: Iterable[Totals]) -> Totals:
    first, *others = ranks
    return replace(
        first,
        written=first.written + sum(totals.written for totals in others),
        size=first.size + sum(totals.size for totals in others),
        deltas=first.deltas + sum(totals.deltas for totals in others),
    )
