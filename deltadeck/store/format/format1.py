"""Turns the records of format 1 into those of format 2, in memory. No other module knows them."""

from collections import Counter
from collections.abc import Collection
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import index, keys, records
from deltadeck.store.format.index import Index
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import NOWHERE, Finding, History, Ledger, Timeline
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import Checkpoint, Commit, Count, Ranks, RankState, Time

VERSION = 1


class _Manifest(msgspec.Struct):
    ranks: list[RankState]


class _Timeline(msgspec.Struct):
    nonce: str
    ranks: Ranks
    ancestors: list[Point]
    rollbacks: list[tuple[str, int]] = []
    retention: Retention | None = None


class _Checkpoint(msgspec.Struct):
    point: Point
    step: Count
    time: Time
    keep: bool
    written: Count
    size: Count
    manifest: str
    abandoned: Time | None = None


class _Ledger(msgspec.Struct):
    frontier: Point = NOWHERE
    checkpoints: list[_Checkpoint] = []
    retention: Retention = Retention()
    nans: dict[str, tuple[Point, Point]] = {}


def is_used(listing: Collection[str]) -> bool:
    """Whether a trainer of format 1 has claimed a store that has no ledger."""
    stems = set(map(keys.stem, listing))
    # Only format 1 gave a timeline a witness, or kept commits in the catalog.
    witnessed = (key for key in stems if key + keys.SEEN in listing)
    return any(map(keys.COMMIT.fullmatch, stems)) or any(map(keys.TIMELINE.fullmatch, witnessed))


def ledger(store: Store, number: int, listing: Collection[str]) -> Ledger:
    """The store as a listing and format 1's ledger of this number show it, every timeline ended."""
    key = keys.ledger(number) if number else None
    old = records.fetch(store, key, _Ledger, VERSION) if key else _Ledger()
    # A witness stands for its record: if that is lost, reading it fails, as it should.
    present = {name.removesuffix(keys.SEEN) for name in listing}
    commits = Counter(keys.point_in(m) for m in map(keys.COMMIT.fullmatch, present) if m)
    needed = {point.timeline for point in (*commits, *(c.point for c in old.checkpoints))}
    timelines: dict[int, Timeline] = {}
    retention, run = old.retention, ""
    for timeline in sorted(needed):
        record = records.fetch(store, keys.timeline(timeline), _Timeline, VERSION)
        forks = [None, *record.ancestors]
        for fork, end in zip(forks, record.ancestors, strict=False):
            timelines.setdefault(
                end.timeline, Timeline(end.timeline, 1, fork, [], 0, None, VERSION)
            )
        whole = (p.seq for p, n in commits.items() if p.timeline == timeline and n >= record.ranks)
        timelines[timeline] = Timeline(
            timeline,
            record.ranks,
            forks[-1],
            record.rollbacks,
            max(whole, default=0),
            None,
            VERSION,
        )
        if timeline > old.frontier.timeline:
            retention = record.retention or retention
        run = record.nonce
    ordered = [timelines[timeline] for timeline in sorted(timelines)]
    # One more than its merges, so that the plan and the output of an unfinished one are garbage.
    return Ledger(run, number + 1, old.frontier, key, None, ordered, retention)


def history(store: Store, key: str, timelines: Collection[Timeline]) -> History:
    old = records.fetch(store, key, _Ledger, VERSION)
    ranks = {timeline.number: timeline.ranks for timeline in timelines}
    checkpoints = [
        Checkpoint(
            *(c.point, c.step, c.time, c.keep, c.written, c.size),
            ranks=ranks.get(c.point.timeline, 1),
            base=c.manifest,
            first=c.point.seq + 1,
            format=VERSION,
            abandoned=c.abandoned,
        )
        for c in old.checkpoints
    ]
    findings = [Finding(point, table, 0, "nan") for table, (_, point) in old.nans.items()]
    return History(checkpoints, [], findings)


def commit_key(point: Point, rank: int) -> str:
    return f"catalog/commit-{point}-{rank:06d}"


def commit(uri: str, key: str, data: bytes, point: Point) -> Index:
    return index.from_commit(records.decode(uri, key, data, Commit, VERSION), point)


def is_manifest(base: str) -> bool:
    """Whether a checkpoint's base is one record for all ranks, and not a prefix of indexes."""
    return bool(keys.OBJECT.fullmatch(base))


def base_index(store: Store, key: str, rank: int) -> Index:
    states = _manifest(store.uri, key, store.get(key, records.MAX_RECORD_BYTES)).ranks
    if rank >= len(states):
        raise Damaged(f"{store.uri}/{key} lacks rank {rank}")
    shards = [replace(shard, extends=False) for shard in states[rank].shards]
    stored = [number for number, shard in enumerate(shards) if not shard.copy_of]
    return index.from_shards(shards, states[rank].tree, keys.point_of(key), stored)


@lru_cache(maxsize=1)  # Each of a checkpoint's ranks is asked for in turn.
def _manifest(uri: str, key: str, data: bytes) -> _Manifest:
    return records.decode(uri, key, data, _Manifest, VERSION)
