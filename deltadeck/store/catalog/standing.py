"""What one rank's next commit builds on. Unlike a catalog, this asks nothing of other ranks."""

from collections.abc import Callable, Iterable

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Missing, Store
from deltadeck.store.catalog import ledgers
from deltadeck.store.catalog.indexes import Chain, IndexReader
from deltadeck.store.catalog.lineage import Findings, Lineage
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import Finding
from deltadeck.store.format.records import Checkpoint, Shard


class Standing:
    """The store just before the commits of `point`."""

    def __init__(self, store: Store, found: ledgers.Newest, point: Point) -> None:
        self._store, self._point, self._frontier = store, point, found.ledger.frontier
        self._history = history = ledgers.history(store, found)
        self._timelines = {t.number: t for t in (*history.timelines, *found.ledger.timelines)}
        self._findings = Findings(history.findings, found.listing, self._frontier)

    @property
    def settled(self) -> bool:
        """True if the commit can change nothing: it is merged already, or will never be listed."""
        return self._point <= self._frontier or self._point.timeline not in self._timelines

    @property
    def ranks(self) -> int:
        return self._timelines[self._point.timeline].ranks

    def findings_before(self) -> list[Finding]:
        """The NaNs and infinities in the checkpoint before, on every rank that stored it."""
        before = Point(self._point.timeline, self._point.seq - 1)
        return self._findings.standing(Lineage(before, self._timelines))

    def findings_at(self, rank: int) -> Iterable[Finding]:
        """The markers that are there already for this rank's commit."""
        return (f for f in self._findings.all if (f.point, f.rank) == (self._point, rank))

    def shards_before(self, rank: int) -> list[Shard]:
        """The rank's shards, with all their chunks, at its previous commit of this timeline."""
        line = self._timelines[self._point.timeline]
        base, first = None, line.first_seq
        if self._frontier.timeline == line.number:
            merged = next((c for c in self._history.checkpoints if c.point == self._frontier), None)
            if merged is None:
                raise Damaged(f"the history of {self._store.uri} lacks its newest checkpoint")
            base, first = merged.base, merged.first
        before = Point(line.number, self._point.seq - 1)
        checkpoint = Checkpoint(before, 0, 0, False, 0, 0, ranks=line.ranks, base=base, first=first)
        return Chain(IndexReader(self._store), rank).at(checkpoint).shards


def with_standing[Result](
    store: Store, point: Point, action: Callable[[Standing], Result]
) -> Result:
    """Run `action`, and again whenever a merge has replaced something under it."""
    least: int | None = 0
    while True:
        found = ledgers.find(store, least or 0)
        if (least := ledgers.successor(store, found)) is not None:
            continue
        try:
            return action(Standing(store, found, point))
        except Missing:
            if (least := ledgers.successor(store, found)) is None:
                raise
