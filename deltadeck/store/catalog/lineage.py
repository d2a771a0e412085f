"""Which checkpoints led to a given one, and where along them a table stopped being finite."""

from collections.abc import Collection, Iterable, Mapping

import msgspec

from deltadeck.store.format import format1, keys
from deltadeck.store.format.keys import Point
from deltadeck.store.format.ledger import Finding, Timeline


class Lineage:
    """A checkpoint and all that it descends from, whether they are still listed or not."""

    def __init__(self, point: Point, timelines: Mapping[int, Timeline]) -> None:
        self.ends: dict[int, int] = {}
        """For each timeline, the newest first: the last sequence number that belongs."""
        self.unwatched = False
        """Whether it began in format 1, which did not note the infinities that a run began with."""
        fork: Point | None = point
        while fork and fork.timeline not in self.ends:
            self.ends[fork.timeline] = fork.seq
            line = timelines.get(fork.timeline)
            self.unwatched = line is not None and line.format == format1.VERSION
            fork = line.fork if line else None

    def __contains__(self, point: Point) -> bool:
        return point.seq <= self.ends.get(point.timeline, -1)


class Findings:
    """What the sidecars have seen of NaNs and infinities: in the history, and in newer markers."""

    def __init__(
        self, merged: Iterable[Finding], listing: Collection[str], frontier: Point
    ) -> None:
        marked = (
            msgspec.convert([keys.point_in(m), m["table"], int(m["rank"] or 0), m["kind"]], Finding)
            for m in map(keys.VALUES.fullmatch, listing)
            if m and keys.point_in(m) > frontier
        )
        self.all = sorted({*merged, *marked})

    def at_start(self, lineage: Lineage) -> set[str]:
        """The hashes of the tables that were not finite in the lineage's first checkpoint."""
        return {f.table for f in self._along(lineage) if f.point.seq == 1 and f.kind != "finite"}

    def standing(self, lineage: Lineage) -> list[Finding]:
        """The findings of NaNs and infinities that no later one of the lineage takes back."""
        last = {(finding.table, finding.rank): finding for finding in self._along(lineage)}
        return [finding for finding in last.values() if finding.kind != "finite"]

    def finite(self, lineage: Lineage) -> bool:
        masks = self.at_start(lineage)
        standing = self.standing(lineage)
        return all(f.kind == "inf" and (f.table in masks or lineage.unwatched) for f in standing)

    def onsets(self, lineage: Lineage) -> set[Point]:
        """The checkpoints at which some table first held a NaN, or first an infinity."""
        found = (f for f in reversed(self._along(lineage)) if f.kind != "finite")
        return set({(finding.table, finding.kind): finding.point for finding in found}.values())

    def _along(self, lineage: Lineage) -> list[Finding]:
        return [finding for finding in self.all if finding.point in lineage]
