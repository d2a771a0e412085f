"""Writes the checkpoints of one timeline: every rank captures the same step, or none does.

An error on any rank is raised on all. It leaves the changed rows dirty, so the next call works.
"""

from collections.abc import Callable, Mapping
from typing import Any

from deltadeck.staging.lane import Lane
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.catalog.timeline import Claim
from deltadeck.train.capture import decision, owners
from deltadeck.train.capture.decision import Action, History, Vote
from deltadeck.train.capture.parts import PART_BYTES
from deltadeck.train.capture.scanner import DirtyScanner, ShardState
from deltadeck.train.capture.stager import Capture, Draft, Stager, Written
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.state.snapshot import Plan, Snapshot

__all__ = ["Writer", "Written"]

_BLOCKING_SECONDS = 5.0
"""How long a periodic checkpoint blocks on a store that says nothing."""


class Writer:
    def __init__(self, lane: Lane, ranks: Ranks, scanner: DirtyScanner, claim: Claim) -> None:
        self._lane, self._ranks, self._scanner = lane, ranks, scanner
        self._stager = Stager(lane, scanner, ranks.rank, claim)
        self._history = History()
        self._plan: Plan = {}
        if claim.inherited:
            self._inherit(Tables(claim.inherited))

    @property
    def precopying(self) -> bool:
        return self._history.backlog is not None

    def caught_up(self) -> bool:
        return not self._lane.used and not self._stager.dirty_bytes()

    def precopy(self) -> None:
        """Ship more of the rows that are known to be dirty. It involves no other rank."""
        self._stager.recover()
        if self._lane.fitting([min(PART_BYTES, self._lane.largest_slot)]):
            self._scanner.engines.follow_training()
            self._stager.stage(self._stager.plan()[0])
            self._scanner.release(keep_tensors=True)

    def checkpoint(
        self,
        values: Callable[[], dict[str, Any]],
        step: int,
        keep: bool,
        timeout: float | None,
        metrics: Mapping[str, float] | None = None,
    ) -> Written | None:
        """Capture this step on all ranks, or return None on all and go on as a pre-copy.

        With `timeout`, block until it is staged, for as long as the store makes progress.
        """
        history, self._history = self._history, self._history._replace(backlog=None)
        attempt = _Attempt(self._lane, self._scanner, self._stager, history, timeout)
        ranks, periodic = self._ranks, timeout is None

        def look() -> None:
            self._stager.recover()
            self._lane.flush()
            self._scanner.engines.follow_training()
            snapshot = Snapshot(values(), pack=True, plan=self._plan)
            self._plan, tree, pieces = snapshot.plan, snapshot.encode(), snapshot.all_pieces()
            attempt.scan(Capture(step, keep, dict(metrics or {}), tree, pieces, {}), ranks.count)

        try:
            assignment = self._scan_and_assign(look, step)
            verdict = ranks.maximum(lambda: attempt.stage(assignment, ranks.rank))
            action = decision.decide(Vote(*map(bool, verdict[: len(Vote._fields)])), periodic)
            if action is Action.BLOCK and not ranks.any(lambda: not attempt.finish()):
                action = Action.COMMIT
            draft = attempt.draft if action is Action.COMMIT else None
            self._history = decision.remember(
                history, attempt.vote, attempt.backlog, self._lane.capacity, periodic, bool(draft)
            )
            return self._stager.commit(draft) if draft else None
        finally:
            self._scanner.release(keep_tensors=self.precopying)

    def _scan_and_assign(self, scan: Callable[[], None], step: int) -> owners.Assignment | None:
        """Scan, and agree on who writes each shard. A rank that is alone writes them all."""
        scanner = self._scanner
        if self._ranks.count == 1:
            scan()
            return None

        def report(first: Callable[[], None]) -> owners.Assignment:
            def holdings() -> owners.Holdings:
                first()
                return owners.holdings(step, scanner.shards.values())

            return self._ranks.assign(holdings, owners.assign)

        def complete_digests() -> None:
            pairs = zip(scanner.shards.values(), assignment.exclusive, strict=True)
            now_shared = [shard for shard, exclusive in pairs if shard.exclusive and not exclusive]
            with self._stager.changing():
                scanner.refresh(now_shared)
            for shard in now_shared:
                shard.exclusive = False

        assignment = report(scan)
        return report(complete_digests) if assignment.provisional else assignment

    def _inherit(self, tables: Tables) -> None:
        """Let the first commit name the restored chunks, where a shard is as it was stored."""
        for shard in self._scanner.shards.values():
            piece = shard.piece
            live = piece.dtype, piece.shape, piece.box, shard.tracker.digest
            for stored in tables.held(piece.name, within=[piece.box]):
                if (stored.dtype, stored.shape, stored.box, stored.digest) == live:
                    shard.owned, shard.chunks = True, list(stored.chunks)


class _Attempt:
    """This rank's work for one call of `Writer.checkpoint`, in the steps between agreements."""

    capture: Capture
    vote: Vote

    def __init__(
        self,
        lane: Lane,
        scanner: DirtyScanner,
        stager: Stager,
        history: History,
        timeout: float | None,
    ) -> None:
        self._lane, self._scanner, self._stager = lane, scanner, stager
        self._history, self._timeout = history, timeout
        self.draft: Draft | None = None
        """The commit, once every row is staged and the lane has room for it."""
        self.backlog = 0

    def scan(self, capture: Capture, ranks: int) -> None:
        self.capture = capture
        self._scanner.track(capture.pieces)
        with self._stager.changing():
            self._scanner.find_changes(thorough=self._timeout is not None, alone=ranks == 1)

    def stage(self, assignment: owners.Assignment | None, rank: int) -> Vote:
        """Stage as much as fits of the shards that this rank is to write."""
        lane, stager = self._lane, self._stager
        with stager.changing():
            self._take_over(assignment, rank)
        needed = stager.dirty_bytes()
        # A pre-copy ships the first, whole state without a stall, and so without a larger arena.
        if self._timeout is not None or any(s.extends for s in self._scanner.shards.values()):
            lane.expect(needed + len(self.capture.tree))
        parts, whole = stager.plan()
        stager.stage(parts)
        if whole:
            draft = stager.draft(self.capture)
            sizes = draft.sizes
            needed += sum(sizes)
            self.draft = draft if lane.fitting(sizes) == len(sizes) else None
        self.backlog = 0 if self.draft else needed
        failing = lane.link.error is not None
        self.vote = decision.vote(self._history, None if self.draft else needed, failing)
        return self.vote

    def finish(self) -> bool:
        """Block until the rest is staged. False if the store makes no progress."""
        if self.draft is None:
            asked = self._timeout is not None
            timeout = _BLOCKING_SECONDS if self._timeout is None else self._timeout
            self.draft = self._stager.stream(self.capture, timeout, ignore_errors=asked)
        return self.draft is not None

    def _take_over(self, assignment: owners.Assignment | None, rank: int) -> None:
        shards = self._scanner.shards.values()
        if assignment is None:
            changed: list[ShardState] = [shard for shard in shards if not shard.owned]
        else:
            changed = []
            answers = assignment.owners.tolist(), assignment.exclusive.tolist()
            for shard, owner, exclusive in zip(shards, *answers, strict=True):
                shard.exclusive = exclusive
                if owner != rank:
                    self.capture.owners[shard] = owner
                if shard.owned != (owner == rank):
                    changed.append(shard)
        for shard in changed:
            shard.owned, shard.chunks, shard.extends = not shard.owned, [], False
            self._scanner.mark_all(shard, shard.owned)
