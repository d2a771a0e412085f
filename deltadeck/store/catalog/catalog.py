"""Which checkpoints a store lists, and what each consists of.

One listing shows the timelines, the newest ledger and the commits since. Merges keep those few, so
the cost does not grow with the history.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from msgspec.structs import replace

from deltadeck.errors import Damaged, NoCheckpoint
from deltadeck.store.backends.interface import Missing, Store
from deltadeck.store.format import keys, layers, records
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint, Commit, Ledger, Manifest, Record, Timeline

Result = TypeVar("Result")


class Catalog:
    """The store as one listing saw it. Records are read when needed, and only once."""

    def __init__(self, store: Store, earlier: "Catalog | None" = None) -> None:
        self.store = store
        self.listing = store.list(keys.CATALOG)
        self.version = 0
        self.timelines: set[int] = set()
        self.nans: list[tuple[Point, str]] = []
        self._ranks: dict[Point, set[int]] = defaultdict(set)
        # A witness stands for its record: if that is lost, reading it fails, as it should.
        present = {key.removesuffix(keys.SEEN) for key in self.listing}
        for key in present:
            if match := keys.COMMIT.fullmatch(key):
                self._ranks[keys.point_in(match)].add(int(match["rank"]))
                self.timelines.add(int(match["timeline"]))
            elif match := keys.TIMELINE.fullmatch(key):
                self.timelines.add(int(match["timeline"]))
            elif match := keys.LEDGER.fullmatch(key):
                self.version = max(self.version, int(match["version"]))
            elif match := keys.NAN.fullmatch(key):
                self.nans.append((keys.point_in(match), match["table"]))
        self._records: dict[str, Any] = {}
        self._resolved: tuple[Point, Manifest] | None = None
        if earlier and earlier.version == self.version:
            self._records, self._resolved = earlier._records, earlier._resolved

    @property
    def ledger(self) -> Ledger:
        return self._record(keys.ledger(self.version), Ledger) if self.version else Ledger()

    def timeline(self, number: int) -> Timeline:
        return self._record(keys.timeline(number), Timeline)

    @cached_property
    def fresh(self) -> list[Point]:
        """The checkpoints that every rank has committed since the last merge, oldest first."""
        frontier = self.ledger.frontier
        return sorted(
            point
            for point, ranks in self._ranks.items()
            if point > frontier and len(ranks) >= self.timeline(point.timeline).ranks
        )

    @property
    def head(self) -> Point | None:
        """The newest checkpoint."""
        if self.fresh:
            return self.fresh[-1]
        return self.ledger.frontier if self.version else None

    def in_lineage(self, point: Point) -> bool:
        head = self.head
        return head is not None and (
            point.timeline == head.timeline or self.timeline(head.timeline).descends_from(point)
        )

    def checkpoint(self, point: Point) -> Checkpoint:
        if point > self.ledger.frontier:
            commits = self._commits([point])[0]
            first = commits[0]
            size = sum(s.box.size for c in commits for s in c.state.shards if not s.copy_of)
            written = sum(commit.written for commit in commits)
            return Checkpoint(point, first.step, first.time, first.keep, written, size)
        for checkpoint in self.ledger.checkpoints:
            if checkpoint.point == point:
                return checkpoint
        raise NoCheckpoint(f"{self.store.uri} no longer retains checkpoint {point}")

    def points(self) -> list[Point]:
        """Every listed checkpoint, oldest first, those that a rollback left behind included."""
        return [checkpoint.point for checkpoint in self.ledger.checkpoints] + self.fresh

    def everything(self) -> list[Checkpoint]:
        return self.those(lambda _: True)

    def those(self, wanted: Callable[[Point], bool]) -> list[Checkpoint]:
        """Some of the listed checkpoints, oldest first. Damage to the others does not matter."""
        fresh = [point for point in self.fresh if wanted(point)]
        self._commits(fresh)
        settled = [c for c in self.ledger.checkpoints if wanted(c.point)]
        return settled + [self.checkpoint(point) for point in fresh]

    def lineage(self) -> list[Checkpoint]:
        """The head and what led to it, oldest first. A step that was saved twice shows once."""
        steps: dict[int, Checkpoint] = {}
        for checkpoint in self.those(self.in_lineage):
            twin = steps.pop(checkpoint.step, checkpoint)
            steps[checkpoint.step] = replace(checkpoint, keep=checkpoint.keep or twin.keep)
        return list(steps.values())

    def find(self, step: int | str | None = None) -> Checkpoint:
        """The newest checkpoint, or that of a step: in the lineage if it has one, else outside."""
        if self.head is None:
            raise NoCheckpoint(f"{self.store.uri} holds no checkpoint")
        if step is None:
            return self.checkpoint(self.head)
        if isinstance(step, str):
            raise NoCheckpoint(f"{self.store.uri} has no tag {step!r}")
        steps, damage = set(), None
        for point in sorted(self.points(), key=lambda p: (self.in_lineage(p), p), reverse=True):
            if damage and not self.in_lineage(point):
                break
            try:
                checkpoint = self.checkpoint(point)
            except Damaged as error:  # An older step may still be whole.
                damage = error
                continue
            if checkpoint.step == step:
                return checkpoint
            steps.add(checkpoint.step)
        if damage:
            raise damage
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
        raise NoCheckpoint(
            f"{self.store.uri} has no checkpoint of step {step}; the nearest are"
            f" {', '.join(map(str, nearest))}"
        )

    def manifest(self, point: Point) -> Manifest:
        """All that a checkpoint consists of."""
        frontier, resolved = self.ledger.frontier, self._resolved
        if point <= frontier:
            return self._settled(point)
        if resolved and resolved[0].timeline == point.timeline and resolved[0] <= point:
            done, manifest = resolved[0].seq, resolved[1]
        elif frontier.timeline == point.timeline:
            done, manifest = frontier.seq, self._settled(frontier)
        else:
            done, manifest = self.timeline(point.timeline).first_seq - 1, Manifest([])
        if not 0 <= point.seq - done <= 2 * len(self.listing):
            raise Damaged(f"{self._name(keys.commit(point, 0))} has lost the commits before it")
        chain = [Point(point.timeline, seq) for seq in range(done + 1, point.seq + 1)]
        for link, commits in zip(chain, self._commits(chain), strict=True):
            below = dict(enumerate(manifest.ranks))
            manifest = Manifest(
                [
                    layers.extend(below.get(rank), c.state, self._name(keys.commit(link, rank)))
                    for rank, c in enumerate(commits)
                ]
            )
        self._resolved = point, manifest
        return manifest

    def _settled(self, point: Point) -> Manifest:
        key = self.checkpoint(point).manifest or ""
        if not keys.OBJECT.fullmatch(key):
            raise Damaged(f"{self._name(keys.ledger(self.version))} names an impossible manifest")
        stored = records.fetch(self.store, key, Manifest)
        return Manifest([layers.extend(None, state, self._name(key)) for state in stored.ranks])

    def _commits(self, points: Iterable[Point]) -> list[list[Commit]]:
        names = [
            [keys.commit(point, rank) for rank in range(self.timeline(point.timeline).ranks)]
            for point in points
        ]
        unread = [key for row in names for key in row if key not in self._records]
        if len(unread) > 1:
            with ThreadPoolExecutor(self.store.readers) as pool:
                list(pool.map(lambda key: self._record(key, Commit), unread))
        return [[self._record(key, Commit) for key in row] for row in names]

    def _record(self, key: str, kind: type[Record]) -> Record:
        if key not in self._records:
            self._records[key] = records.fetch(self.store, key, kind)
        record: Record = self._records[key]
        return record

    def _name(self, key: str) -> str:
        return f"{self.store.uri}/{key}"


def with_catalog(
    store: Store, action: Callable[[Catalog], Result], earlier: Catalog | None = None
) -> Result:
    """Run `action`, and plan again whenever a merge has replaced something under it."""
    catalog = Catalog(store, earlier)
    while True:
        try:
            return action(catalog)
        except Missing:
            version, catalog = catalog.version, Catalog(store)
            if catalog.version == version:
                raise
