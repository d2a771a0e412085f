"""Writes one rank's checkpoints of one timeline into its lane.

When the dirty rows do not fit, it ships what does and training goes on: a pre-copy. The checkpoint
closes at a later step, when the rest fits.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import xxhash

from deltadeck.errors import StagingError, StateError
from deltadeck.fingerprint.tracker import Copy
from deltadeck.staging import protocol
from deltadeck.staging.arena import slot_size
from deltadeck.staging.lane import Lane
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.catalog.timeline import Claim
from deltadeck.store.format import extents, keys, layers, nodes, records
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Commit, RankState, Shard
from deltadeck.train.capture.parts import PART_BYTES, Part, plan_parts
from deltadeck.train.capture.scanner import DirtyScanner, ShardState
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.state.snapshot import Snapshot
from deltadeck.units import format_size

_SHRINKING = 0.8
"""A pre-copy converges while each round leaves at most this share of the round before."""
_BLOCKING_SECONDS = 5.0
"""How long a periodic checkpoint blocks on a store that says nothing."""


class Written(NamedTuple):
    """What a checkpoint took of this rank's state."""

    size: int
    state_size: int
    largest: tuple[str, float]
    """The table that most was written of, and its share of that table."""


class _Draft(NamedTuple):
    """A commit, ready for its slot."""

    record: bytes
    note: bytes

    @property
    def slot(self) -> int:
        return slot_size(len(self.record), len(self.note))


class Writer:
    def __init__(self, lane: Lane, ranks: Ranks, scanner: DirtyScanner, claim: Claim) -> None:
        self._lane, self._ranks, self._scanner = lane, ranks, scanner
        self._point, self._stamp, self._parts = claim.first, claim.stamp, 0
        lane.discard()
        self._written: dict[str, int] = defaultdict(int)
        self._owners: dict[tuple[str, Box], int] = {}
        self._backlog: int | None = None
        """During a pre-copy, the bytes that were dirty at its last scan."""
        self._diverges = False
        self._torn = False
        if claim.inherited:
            self._inherit(Tables(claim.inherited))

    @property
    def precopying(self) -> bool:
        return self._backlog is not None

    def caught_up(self) -> bool:
        return not self._lane.used and not any(s.tracker.counts.any() for s in self._owned())

    def precopy(self) -> None:
        """Ship more of the rows that are known to be dirty. It involves no other rank."""
        if self._lane.fitting([min(PART_BYTES, self._lane.largest_slot)]):
            self._stage(self._fitting()[0], rehash=True)
            self._scanner.release(keep_tensors=True)

    def checkpoint(
        self, values: Callable[[], dict[str, Any]], step: int, keep: bool, timeout: float | None
    ) -> Written | None:
        """Capture this step on all ranks, or return None on all and go on as a pre-copy.

        With `timeout`, block until it is staged, for as long as the store makes progress.
        """
        snapshot = self._scan(values, step, thorough=timeout is not None)
        state = nodes.encode(snapshot.trees)
        parts, whole = self._fitting()
        draft = self._draft(snapshot, state, parts, step, keep) if whole else None
        slots = [part.slot for part in parts] + ([draft.slot] if draft else [])
        fits = draft is not None and self._lane.fitting(slots) == len(slots)
        backlog = 0 if fits else self._dirty_bytes()
        diverges = not fits and (
            self._diverges if self._backlog is None else backlog > _SHRINKING * self._backlog
        )
        healthy = self._lane.link.error is None
        views = self._ranks.gather(lambda: (self._check(draft) and fits, diverges, healthy))
        all_fit = all(view[0] for view in views)
        block = any(view[1] for view in views) and all(view[2] for view in views)

        self._stage(parts, rehash=False)
        if not all_fit:
            draft = None
            if timeout is not None or block:
                draft = self._stream(lambda: self._draft(snapshot, state, [], step, keep), timeout)
            if not all(self._ranks.gather(lambda: self._check(draft) and draft is not None)):
                draft = None
        if timeout is None:  # Once a pre-copy has failed to converge, the next is not tried.
            self._diverges = diverges and backlog > self._lane.capacity
        self._backlog = None if draft else backlog
        self._scanner.release(keep_tensors=not draft)
        return self._commit(draft) if draft else None

    def _inherit(self, tables: Tables) -> None:
        """Let the first commit name the restored chunks, where a shard is as it was stored."""
        for shard in self._scanner.shards.values():
            name = shard.piece.name
            for stored in tables.held(name):
                identity = name, stored.dtype, stored.shape, stored.box
                if identity == shard.piece[:4] and stored.digest == shard.tracker.digest:
                    shard.owned, shard.chunks = True, list(stored.chunks)

    def _scan(self, values: Callable[[], dict[str, Any]], step: int, thorough: bool) -> Snapshot:
        """Find the changed rows, and which rank writes each shard that several hold alike."""
        scanner, rank, snapshots = self._scanner, self._ranks.rank, []

        def look() -> tuple[int, list[int]]:
            snapshots.append(Snapshot(values()))
            self._start_change()
            scanner.scan(snapshots[0].all_pieces(), thorough)
            self._torn = False
            return step, [_identity(s) for s in scanner.shards.values() if self._ranks.count > 1]

        views = self._ranks.gather(look)
        if len(steps := {view[0] for view in views}) > 1:
            raise StateError(
                f"the ranks are at steps {min(steps)} to {max(steps)}; all must call step() alike"
            )
        first = {identity: r for r in reversed(range(rank)) for identity in views[r][1]}
        identities = iter(views[rank][1])
        self._owners = {}
        self._start_change()
        for key, shard in scanner.shards.items():
            owner = self._owners[key] = first.get(next(identities, -1), rank)
            if shard.owned != (owner == rank):
                shard.owned, shard.chunks, shard.extends = owner == rank, [], False
                shard.tracker.mark_all(shard.owned)
        self._torn = False
        return snapshots[0]

    def _owned(self) -> Iterator[ShardState]:
        return (shard for shard in self._scanner.shards.values() if shard.owned)

    def _dirty_bytes(self) -> int:
        return sum(int(s.tracker.counts.sum()) * s.piece.box.width for s in self._owned())

    def _fitting(self) -> tuple[list[Part], bool]:
        """The next parts that fit the lane now, and whether they hold every dirty row."""
        lane, rank, planned = self._lane, self._ranks.rank, []

        def slots() -> Iterator[int]:
            for part in plan_parts(
                self._owned(), self._point, rank, self._parts, lane.largest_slot
            ):
                planned.append(part)
                yield part.slot

        count = lane.fitting(slots())
        return planned[:count], count == len(planned)

    def _stage(self, parts: Sequence[Part], rehash: bool) -> None:
        copies = []
        self._start_change()
        for part in parts:
            slot = self._lane.reserve(part.size, part.note)
            for shard, cut, chunk in part.contents:
                width, start = shard.piece.box.width, slot.offset + chunk.offset
                ids = start + extents.extent_size(cut.count * width)
                copies.append((shard.device, Copy(shard.rows(), cut, start, ids)))
                shard.chunks.append(chunk)
                self._written[shard.piece.name] += chunk.size(width)
        self._parts += len(parts)
        if copies:
            self._lane.hand_over(self._scanner.gather(copies, self._lane.memory, rehash))
        self._torn = False

    def _start_change(self) -> None:
        """Cut short, as by Ctrl-C, a change may leave rows marked clean that were never sent."""
        if self._torn:
            raise StagingError("an earlier capture was cut short; call restore(), or start again")
        self._torn = True

    def _stream(self, make_draft: Callable[[], _Draft], timeout: float | None) -> _Draft | None:
        """Block, and ship the rest as room appears. None if the store makes no progress."""
        lane = self._lane

        def room_for(size: int) -> bool:
            return lane.wait_until(
                lambda: lane.fitting([min(size, lane.largest_slot)]) == 1,
                _BLOCKING_SECONDS if timeout is None else timeout,
                ignore_errors=timeout is not None,
            )

        while True:
            parts, whole = self._fitting()
            self._stage(parts, rehash=False)
            if whole:
                draft = make_draft()
                return draft if room_for(draft.slot) else None
            if not room_for(2 * PART_BYTES):
                return None

    def _draft(
        self, snapshot: Snapshot, state: bytes, parts: Sequence[Part], step: int, keep: bool
    ) -> _Draft:
        """The commit as it will be once these parts are staged."""
        rank, written = self._ranks.rank, sum(self._written.values())
        coming: dict[ShardState, list[Chunk]] = defaultdict(list)
        for part in parts:
            written += part.size
            for shard, _, chunk in part.contents:
                coming[shard].append(chunk)
        shards = []
        for piece in snapshot.all_pieces():
            key = piece.tied_to or piece.name, piece.box
            shard, owner = self._scanner.shards[key], self._owners[key]
            head = *piece[:4], shard.tracker.digest
            if piece.tied_to or owner != rank:
                shards.append(Shard(*head, [], copy_of=(owner, key[0])))
                continue
            chunks = shard.chunks + coming.get(shard, [])
            if shard.chunks:  # A pre-copy may have shipped a block more than once.
                chunks = layers.visible(piece.box, chunks)
            shards.append(Shard(*head, chunks, shard.extends))
        commit = Commit(step, time.time(), keep, written, RankState(state, shards))
        note = protocol.encode(protocol.CommitNote(self._point, rank, step, self._stamp))
        return _Draft(records.encode(keys.commit(self._point, rank), commit), note)

    def _check(self, draft: _Draft | None) -> bool:
        if draft and draft.slot > self._lane.largest_slot:
            raise StagingError(
                f"too little shared memory: the state beside its tensors takes"
                f" {format_size(draft.slot)}, over half of this trainer's"
                f" {format_size(self._lane.capacity)}; keep large values in tensors or arrays, or"
                " make the arena larger"
            )
        return True

    def _commit(self, draft: _Draft) -> Written:
        self._start_change()
        self._lane.reserve(len(draft.record), draft.note).payload[:] = draft.record
        self._lane.hand_over()
        self._point = Point(self._point.timeline, self._point.seq + 1)
        sizes: dict[str, int] = defaultdict(int)
        for shard in self._scanner.shards.values():
            shard.chunks, shard.extends = [], shard.owned
            sizes[shard.piece.name] += shard.piece.box.size
        written, self._written, self._torn = self._written, defaultdict(int), False
        name = max(written, key=written.__getitem__, default="")
        share = min(written[name] / max(sizes[name], 1), 1.0)
        return Written(
            sum(written.values()) + len(draft.record), sum(sizes.values()), (name, share)
        )


def _identity(shard: ShardState) -> int:
    return xxhash.xxh3_128_intdigest(protocol.encode((*shard.piece[:4], shard.tracker.digest)))
