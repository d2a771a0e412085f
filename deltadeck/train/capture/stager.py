"""Puts one rank's dirty rows and commits into its lane. It involves no other rank."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import torch

from deltadeck.fingerprint.tracker import Copy
from deltadeck.staging import protocol
from deltadeck.staging.arena import slot_size
from deltadeck.staging.lane import Lane
from deltadeck.store.catalog.timeline import Claim
from deltadeck.store.format import extents, keys, layers, records
from deltadeck.store.format.geometry import ID_BYTES
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Commit, RankState, Shard
from deltadeck.train.capture.parts import PART_BYTES, PlannedPart, part_limit, plan_parts
from deltadeck.train.capture.scanner import DirtyScanner, ShardState
from deltadeck.train.state.pieces import Piece


class Written(NamedTuple):
    """What a checkpoint took of this rank's state."""

    size: int
    """All bytes that were handed to the lane: rows, ids, Python values and the commit."""
    state_size: int
    record_size: int
    """The part of `size` that is the drafted commit."""
    tables: Mapping[str, tuple[int, int]]
    """For each table that anything was written of: those bytes, and the bytes that it holds."""
    tree: bytes = b""
    shards: Sequence[Shard] = ()
    """The commit's tree and shards."""

    @property
    def largest(self) -> tuple[str, float]:
        """The table that most was written of, and its share of that table."""
        name = max(self.tables, key=self.tables.__getitem__, default="")
        written, held = self.tables.get(name, (0, 0))
        return name, min(written / max(held, 1), 1.0)


class Capture(NamedTuple):
    """All that a commit says beside its shards' chunks and digests."""

    step: int
    keep: bool
    metrics: dict[str, float]
    tree: bytes
    pieces: list[Piece]
    owners: dict[ShardState, int]
    """The shards that other ranks write, with those ranks."""


class Draft(NamedTuple):
    """An encoded commit, as the payloads and notes of its slots. Most commits need only one."""

    slots: list[tuple[memoryview, bytes]]
    state: RankState

    @property
    def sizes(self) -> list[int]:
        return [slot_size(len(payload), len(note)) for payload, note in self.slots]


class Stager:
    def __init__(self, lane: Lane, scanner: DirtyScanner, rank: int, claim: Claim) -> None:
        self._lane, self._scanner, self._rank = lane, scanner, rank
        self._point, self._stamp, self._parts = claim.first, claim.stamp, 0
        self._written: dict[str, int] = defaultdict(int)
        self._spilled = 0
        self._torn = False
        lane.discard()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Cut short, as by Ctrl-C, a change may leave rows marked clean that were never staged."""
        self._torn = True
        yield
        self._torn = False

    def recover(self) -> None:
        """After a change that was cut short, forget every shard, so that all rows are dirty."""
        if self._torn:
            self._lane.discard()
            self._scanner.shards.clear()
            self._torn = False

    def dirty_bytes(self) -> int:
        """About how many bytes the dirty rows take, with their ids."""
        total = 0
        for shard in () if self._torn else self._scanner.shards.values():
            if shard.owned and (dirty := sum(shard.tracker.counts.tolist())):
                _, rows, _, width = shard.tracker.box
                total += min(dirty * (width + ID_BYTES), rows * width)
        return total

    def plan(self) -> tuple[list[PlannedPart], bool]:
        """The next parts that fit the lane now, and whether they hold every dirty row."""
        planned = []

        def slots() -> Iterator[int]:
            for part in plan_parts(self._owned(), self._keys(), self._lane.largest_slot):
                planned.append(part)
                yield part.slot

        fitting = self._lane.fitting(slots())
        return planned[:fitting], fitting == len(planned)

    def stage(self, parts: Sequence[PlannedPart]) -> None:
        if not parts:
            return
        self._lane.flush()  # A GPU has one buffer, which the last download must have left.
        copies: dict[torch.device, list[Copy]] = defaultdict(list)
        written = self._written
        with self.changing():
            self._parts += len(parts)
            for number, part in enumerate(parts):
                base, key = self._lane.reserve(part.size, part.note).offset, part.key
                for shard, cut, offset, size in part.contents:
                    start, piece = base + offset, shard.piece
                    ids = start + extents.ids_offset(cut.count, piece.box.width)
                    copies[shard.device].append(Copy(shard.attached(), cut, start, ids, number))
                    shard.chunks.append(Chunk(key, offset, *cut))
                    written[piece.name] += size
            self._lane.hand_over(self._scanner.gather(copies, self._lane.memory))

    def stream(self, capture: Capture, timeout: float, ignore_errors: bool) -> Draft | None:
        """Block, and ship the rest as room appears. None if the store makes no progress."""
        lane = self._lane

        def room_for(size: int) -> bool:
            wanted = [min(size, lane.largest_slot)]
            return lane.wait_until(lambda: lane.fitting(wanted) == 1, timeout, ignore_errors)

        while True:
            parts, whole = self.plan()
            self.stage(parts)
            if whole:
                break
            if not room_for(2 * PART_BYTES):
                return None
        draft = self.draft(capture)
        while room_for(draft.sizes[0]):
            if len(draft.slots) == 1:
                return draft
            self._spill(*draft.slots.pop(0))
        return None

    def draft(self, capture: Capture) -> Draft:
        """Encode the commit. Every dirty row has been staged, so the digests are final."""
        rank, states, shards = self._rank, self._scanner.shards, []
        for name, dtype, shape, box, _, tied_to in capture.pieces:
            shard = states[tied_to or name, box]
            digest, chunks = shard.tracker.digest, shard.chunks
            if tied_to or not shard.owned:
                original = capture.owners.get(shard, rank), tied_to or name
                shards.append(Shard(name, dtype, shape, box, digest, [], copy_of=original))
                continue
            if chunks and (len(chunks) > 1 or chunks[0].start >= box.rows):
                # A pre-copy may have shipped a block twice, or one that the shard has since lost.
                chunks = layers.visible(box, chunks)
            shards.append(Shard(name, dtype, shape, box, digest, chunks, shard.extends))
        written, state = sum(self._written.values()), RankState(capture.tree, shards)
        commit = Commit(capture.step, time.time(), capture.keep, written, state, capture.metrics)
        record = memoryview(records.encode(keys.commit(self._point, rank), commit))

        limit = part_limit(self._lane.largest_slot) - (64 << 10)
        *heads, tail = (record[start : start + limit] for start in range(0, len(record), limit))
        spilled = [key for key, _ in zip(self._keys(), heads, strict=False)]
        notes: list[protocol.Note] = [protocol.PartNote(key, []) for key in spilled]
        notes.append(protocol.CommitNote(self._point, rank, capture.step, self._stamp, spilled))
        return Draft(list(zip([*heads, tail], map(protocol.encode, notes), strict=True)), state)

    def commit(self, draft: Draft) -> Written:
        """Hand over a draft that fits the lane."""
        *heads, (tail, note) = draft.slots
        for head in heads:
            self._spill(*head)
        held: dict[str, int] = defaultdict(int)
        with self.changing():
            for shard in self._scanner.shards.values():
                shard.chunks, shard.extends = [], shard.owned
                held[shard.piece.name] += shard.piece.box.size
            self._lane.reserve(len(tail), note).payload[:] = tail
            try:
                self._lane.hand_over()
            finally:
                self._point = Point(self._point.timeline, self._point.seq + 1)
        written, self._written = self._written, defaultdict(int)
        record_size, self._spilled = self._spilled + len(tail), 0
        tables = {name: (size, held.get(name, 0)) for name, size in written.items()}
        size, state = sum(written.values()) + record_size, draft.state
        return Written(size, sum(held.values()), record_size, tables, state.tree, state.shards)

    def _spill(self, payload: memoryview, note: bytes) -> None:
        """Send a piece of a large commit ahead, as an object that the sidecar reads back."""
        with self.changing():
            self._parts += 1
            self._spilled += len(payload)
            self._lane.reserve(len(payload), note).payload[:] = payload
            self._lane.hand_over()

    def _owned(self) -> list[ShardState]:
        """A GPU's shards come first and together, so that each object takes one copy from it."""
        owned = [shard for shard in self._scanner.shards.values() if shard.owned]
        if len(devices := {shard.device for shard in owned}) > 1:
            order = sorted(devices, key=str, reverse=True)
            owned.sort(key=lambda shard: order.index(shard.device))
        return owned

    def _keys(self) -> Iterator[str]:
        return (keys.part(self._point, self._rank, number) for number in count(self._parts))
