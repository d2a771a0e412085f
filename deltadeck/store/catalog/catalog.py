"""Which checkpoints a store lists, and what each consists of.

The ledger and the history name the checkpoints up to the last merge. Those since are found by
their names, so a listing that lags hides nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from msgspec.structs import replace

from deltadeck.errors import ConfigError, Damaged, NoCheckpoint
from deltadeck.store.backends.interface import Missing, Store
from deltadeck.store.catalog import ledgers, readers, roots
from deltadeck.store.catalog.indexes import in_parallel, read_commit
from deltadeck.store.catalog.lineage import Findings, Lineage
from deltadeck.store.catalog.manifest import Manifest
from deltadeck.store.format import format1, index, keys
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.index import Totals
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import NOWHERE, Follower, History, Timeline
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint, Chunk

BEST = "best"
_MOST_FRESH = 1_000_000
_MOST_COMMITS = 256
"""Beyond this many, reading a merge's output costs less than finding what it replaced."""


class Catalog:
    """The store at one moment. Records are read when they are needed, and only once."""

    def __init__(self, store: Store, earlier: "Catalog | None" = None) -> None:
        self.store = store
        self.reading: Point | None = None
        """The newest checkpoint whose manifest has been asked for."""
        least: int | None = 0
        while least is not None:
            self.found = ledgers.find(store, least)
            self.ledger = self.found.ledger
            same = earlier if earlier and earlier.ledger.run == self.ledger.run else None
            self._find_end(same)
            # Asked last: a merge that came meanwhile may have deleted what we were looking for.
            least = ledgers.successor(store, self.found)
        self.version = self.ledger.version
        """How many merges have taken effect."""
        self._roots: dict[Point, tuple[Totals, bool]] = {}
        self._manifest: Manifest | None = same._manifest if same else None
        if same and same.version == self.version:
            self._roots = same._roots
            if "history" in vars(same):
                self.history = same.history

    def refreshed(self) -> "Catalog":
        """This catalog if nothing is new, which takes three small requests. Else a newer one."""
        store, found, awaited = self.store, self.found, self._awaited
        if found.legacy:
            same = store.list(keys.CATALOG) == found.listing
        else:
            same = not (awaited and store.exists(awaited))
        if same and ledgers.successor(store, found) is None:
            return self
        return Catalog(store, self)

    @cached_property
    def history(self) -> History:
        return ledgers.history(self.store, self.found)

    @cached_property
    def timelines(self) -> dict[int, Timeline]:
        return {line.number: line for line in (*self.history.timelines, *self.ledger.timelines)}

    @cached_property
    def fresh(self) -> list[Point]:
        """The checkpoints that every rank has committed since the last merge, oldest first."""
        points: list[Point] = []
        for line in self.ledger.timelines:
            if line.number >= self.ledger.frontier.timeline:
                seqs = range(
                    self._merged_to(line) + 1, (self.end if line.last is None else line.last) + 1
                )
                if seqs.stop - seqs.start + len(points) > _MOST_FRESH:
                    raise Damaged(f"{self._ledger_name} gives a timeline an impossible length")
                points += [Point(line.number, seq) for seq in seqs]
        return points

    @property
    def head(self) -> Point | None:
        """The newest checkpoint."""
        if self.fresh:
            return self.fresh[-1]
        return None if self.ledger.frontier == NOWHERE else self.ledger.frontier

    @property
    def tags(self) -> dict[str, Point]:
        return self.ledger.tags

    @property
    def followers(self) -> dict[str, Follower]:
        return self.ledger.followers

    @property
    def rollbacks(self) -> list[tuple[str, int]]:
        """The names and steps of the rollbacks that led to the newest checkpoint."""
        lines = (self.timelines.get(number) for number in self._lineage.ends)
        return [rollback for line in lines if line for rollback in line.rollbacks]

    @cached_property
    def findings(self) -> Findings:
        listing = self.found.listing
        if self.fresh and keys.root(self.fresh[-1]) not in listing:
            # The head may have come after the listing, and so may the markers that precede it.
            listing = listing | self.store.list(keys.CATALOG)
        return Findings(self.history.findings, listing, self.ledger.frontier)

    def finite(self, point: Point) -> bool:
        """False if it holds a NaN, or an infinity in a table that began the run with none."""
        return not self.findings.all or self.findings.finite(self.lineage_of(point))

    def nonfinite_at_start(self) -> Callable[[str], bool]:
        """Tells of a table's name whether it was not finite in the run's first checkpoint."""
        hashes = self.findings.at_start(self._lineage)
        return lambda table: keys.table_hash(table) in hashes

    def nonce(self, point: Point) -> str:
        """Tells a checkpoint from the one at the same point of an earlier store in this place."""
        return self.ledger.run

    def assume(self, policy: Retention | None) -> None:
        """Answer from now on as if the run had this policy, if one is given."""
        self.ledger = replace(self.ledger, retention=policy or self.ledger.retention)

    def lineage_of(self, point: Point) -> Lineage:
        return Lineage(point, self.timelines)

    def in_lineage(self, point: Point) -> bool:
        """Whether the newest checkpoint is this one, or descends from it."""
        return point in self._lineage

    def checkpoint(self, point: Point) -> Checkpoint:
        if point in self._merged:
            checkpoint = self._merged[point]
        elif point in self._fresh:
            checkpoint = self._unmerged(point)
        else:
            raise NoCheckpoint(f"{self.store.uri} no longer retains checkpoint {point}")
        for edit in self.ledger.edits:
            if edit.point == point:
                keep = checkpoint.keep if edit.keep is None else edit.keep
                checkpoint = replace(
                    checkpoint, keep=keep, metrics=checkpoint.metrics | edit.metrics
                )
        return checkpoint

    def points(self) -> list[Point]:
        """Every listed checkpoint, oldest first, those that a rollback left behind included."""
        return [*self._merged, *self.fresh]

    def everything(self) -> list[Checkpoint]:
        return self.those(lambda _: True)

    def those(self, wanted: Callable[[Point], bool]) -> list[Checkpoint]:
        """Some of the listed checkpoints, oldest first. Damage to the others does not matter."""
        points = list(filter(wanted, self.points()))
        unread = [point for point in points if point in self._fresh and point not in self._roots]
        list(in_parallel(self.store.readers, self._root, unread))
        return list(map(self.checkpoint, points))

    def lineage(self) -> list[Checkpoint]:
        """The head and what led to it, oldest first. A step that was saved twice shows once."""
        return one_for_each_step(self.those(self.in_lineage))

    def find(self, step: int | str | None = None) -> Checkpoint:
        """The newest checkpoint, or that of a tag, or of a step: in the lineage if it has one."""
        if self.head is None:
            raise NoCheckpoint(f"{self.store.uri} holds no checkpoint")
        if step is None:
            return self.checkpoint(self.head)
        return self._tagged(step) if isinstance(step, str) else self._of_step(step)

    def manifest(self, point: Point) -> Manifest:
        """All that a checkpoint consists of."""
        checkpoint, earlier = self.checkpoint(point), self._manifest
        self.reading = max(self.reading or point, point)
        if not (earlier and earlier.checkpoint == checkpoint):
            earlier = self._manifest = Manifest(self.store, checkpoint, earlier)
        return earlier

    def written_between(self, since: Point, head: Point) -> dict[tuple[str, Box], list[Chunk]]:
        """The chunks that one timeline's trainers wrote after `since`, as before any merge.

        It raises `Missing` once the commits are collected, and gives up on very many.
        """
        chunks: dict[tuple[str, Box], list[Chunk]] = defaultdict(list)
        line, manifest = self.timelines[head.timeline], self.manifest(head)
        if since.timeline == head.timeline and (head.seq - since.seq) * line.ranks <= _MOST_COMMITS:
            seqs = range(since.seq + 1, head.seq + 1)
            links = (
                (Point(head.timeline, seq), rank) for seq in seqs for rank in range(line.ranks)
            )
            for commit, _ in in_parallel(
                self.store.readers, lambda link: read_commit(self.store, *link, line.format), links
            ):
                schema = manifest.reader.schema(commit)
                for shard in index.changed_shards(commit, schema, self.store.uri).values():
                    chunks[shard.name, shard.box] += shard.chunks
            for name, placement in manifest.layout.tables.items():
                chunks.update({(name, p.box): chunks[p.name, p.box] for p in placement.places()})
        return chunks

    def publish_roots(self) -> None:
        """Store each root that had to be worked out from its commits."""
        for point in self.fresh:
            root, stored = self._root(point)
            if not stored and self.timelines[point.timeline].format != format1.VERSION:
                roots.publish(self.store, point, root)
                self._roots[point] = root, True

    @property
    def incomplete(self) -> bool:
        """Whether rank 0 has committed a checkpoint that some other rank has not."""
        return self._lacking > 0

    def _find_end(self, earlier: "Catalog | None") -> None:
        line = self.ledger.timelines[-1] if self.ledger.timelines else None
        self.end, self._lacking = 0, 0
        """The sequence number that the newest timeline has reached."""
        self._awaited: str | None = None
        if line and line.last is None:
            listed = filter(None, map(keys.ROOT.fullmatch, self.found.listing))
            points = [*map(keys.point_in, listed), (earlier and earlier.head) or NOWHERE]
            known = max(
                [self._merged_to(line), *(p.seq for p in points if p.timeline == line.number)]
            )
            self.end, self._lacking = roots.end_of(self.store, line, known)
            self._awaited = keys.commit(Point(line.number, self.end + 1), self._lacking)

    def _merged_to(self, line: Timeline) -> int:
        frontier = self.ledger.frontier
        return frontier.seq if frontier.timeline == line.number else line.first_seq - 1

    @cached_property
    def _merged(self) -> dict[Point, Checkpoint]:
        return {checkpoint.point: checkpoint for checkpoint in self.history.checkpoints}

    @cached_property
    def _fresh(self) -> set[Point]:
        return set(self.fresh)

    @cached_property
    def _lineage(self) -> Lineage:
        return self.lineage_of(self.head or NOWHERE)

    @property
    def _ledger_name(self) -> str:
        return f"{self.store.uri}/{keys.ledger(self.found.number)}"

    def _root(self, point: Point) -> tuple[Totals, bool]:
        if point not in self._roots:
            self._roots[point] = roots.read(self.store, self.timelines[point.timeline], point)
        return self._roots[point]

    def _unmerged(self, point: Point) -> Checkpoint:
        line, root, frontier = (
            self.timelines[point.timeline],
            self._root(point)[0],
            self.ledger.frontier,
        )
        base, first = None, line.first_seq
        if frontier.timeline == point.timeline:
            below = self.checkpoint(frontier)
            base, first = below.base, below.first
        # A save with the metric that retention ranks by stays only while it is among the best.
        keep = root.keep and self.ledger.retention.by not in root.metrics
        totals = root.step, root.time, keep, root.written, root.size, root.deltas, root.metrics
        return Checkpoint(point, *totals, line.ranks, base, first, line.format)

    def _tagged(self, tag: str) -> Checkpoint:
        uri, policy = self.store.uri, self.ledger.retention
        if tag in self.tags:
            return self.checkpoint(self.tags[tag])
        if tag != BEST:
            known = f"its tags are {', '.join(sorted(self.tags))}" if self.tags else "it has none"
            raise NoCheckpoint(f"{uri} has no tag {tag!r}; {known}")
        if not policy.by:
            raise NoCheckpoint(
                f'{uri} ranks its checkpoints by no metric, so none is "best"; give the run a'
                ' Retention(keep_best=3, by="auc"), or name a step'
            )
        for best in policy.ranked(self.lineage()):
            return best
        raise NoCheckpoint(
            f'no checkpoint of {uri} has the metric {policy.by!r}, so none is "best"'
        )

    def _of_step(self, step: int) -> Checkpoint:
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


def check_step(step: int | str | None) -> int | str | None:
    if step is None or isinstance(step, str):
        return step
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise ConfigError(f"step is {step!r}; give a whole number, a tag, or None for the newest")
    return int(step)


def one_for_each_step(lineage: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Of a step that was saved twice the later stands for both, and has the metrics of both."""
    steps: dict[int, Checkpoint] = {}
    for checkpoint in lineage:
        if twin := steps.pop(checkpoint.step, None):
            keep, metrics = checkpoint.keep or twin.keep, twin.metrics | checkpoint.metrics
            checkpoint = replace(checkpoint, keep=keep, metrics=metrics)
        steps[checkpoint.step] = checkpoint
    return list(steps.values())


def with_catalog[Result](
    store: Store, action: Callable[[Catalog], Result], earlier: Catalog | None = None
) -> Result:
    """Run `action`, and plan again whenever a merge has replaced something under it."""
    catalog = earlier.refreshed() if earlier else Catalog(store)
    with readers.holding(store, lambda: _held_in(catalog)):
        while True:
            try:
                return action(catalog)
            except Missing:
                version, catalog = catalog.version, Catalog(store)
                if catalog.version == version:
                    raise


def _held_in(catalog: Catalog) -> tuple[Point, int] | None:
    return (
        (catalog.reading, catalog.version) if catalog.reading and not catalog.found.legacy else None
    )
