"""The records that say which checkpoints a store lists.

Every change but a commit is a new version of the small ledger: a trainer's start, a merge, a tag.
Each is created conditionally, so they happen in one order. What grows with the run is in the
history, which only merges write.
"""

from typing import Annotated, Literal

import msgspec

from deltadeck.store.format.keys import Point
from deltadeck.store.format.policy import Retention
from deltadeck.store.format.records import FORMAT_VERSION, Checkpoint, Count, Ranks, Time

NOWHERE = Point(0, 0)


class Claim(msgspec.Struct, frozen=True):
    """Reserves a timeline's number, and shuts out the writers of all earlier timelines."""

    nonce: str
    ranks: Ranks


class Timeline(msgspec.Struct, frozen=True, array_like=True):
    """The checkpoints of one group of trainer processes."""

    number: Count
    ranks: Ranks
    fork: Point | None
    """The checkpoint that it goes on from."""
    rollbacks: list[tuple[str, int]] = []
    """The names and steps of the rollbacks that it was started for."""
    last: Count | None = None
    """Once a later timeline has started: the sequence number of its last checkpoint."""
    pin: Checkpoint | None = None
    """The fork as it was then. Merges keep its objects, since the first commits refer to them."""
    format: int = FORMAT_VERSION

    @property
    def first_seq(self) -> int:
        return self.fork.seq + 1 if self.fork else 1


class Edit(msgspec.Struct, frozen=True, array_like=True):
    """A change to a checkpoint's line, which the next merge folds into the history."""

    point: Point
    keep: bool | None = None
    metrics: dict[str, float] = {}


class Follower(msgspec.Struct, frozen=True):
    """A reader that takes every checkpoint in turn."""

    place: Point
    """The last checkpoint that it has finished with."""
    expiry: Time
    """Until then the checkpoints after `place` are retained for it."""


class Garbage(msgspec.Struct, frozen=True, array_like=True):
    """Stands for a stored list of objects that nothing needs."""

    key: Annotated[str, msgspec.Meta(pattern=r"^catalog/garbage-[0-9a-f-]+\Z")]
    version: Count
    since: Time
    size: Count


class Ledger(msgspec.Struct, frozen=True):
    run: str = ""
    """Random, and the same in every version. It tells a store from an earlier one in its place."""
    version: Count = 0
    """How many merges have taken effect."""
    frontier: Point = NOWHERE
    """Up to here the history names all that is listed. Later checkpoints are found by name."""
    history: str | None = None
    usage: str | None = None
    timelines: list[Timeline] = []
    """Those that the history does not have yet, oldest first."""
    retention: Retention = Retention()
    tags: dict[str, Point] = {}
    followers: dict[str, Follower] = {}
    edits: list[Edit] = []
    garbage: list[Garbage] = []
    stored: Count = 0
    """Bytes of the objects that the checkpoints up to the frontier need."""
    upgrading: bool = False
    """If set, this only shuts out format 1's merges, and the ledger before it still holds."""


class Finding(msgspec.Struct, frozen=True, array_like=True, order=True):
    """From this checkpoint on, a rank's rows of a table hold a NaN, an infinity or neither."""

    point: Point
    table: Annotated[str, msgspec.Meta(max_length=16)]
    """The hash of its name."""
    rank: Count
    kind: Literal["nan", "inf", "finite"]


class History(msgspec.Struct, frozen=True):
    checkpoints: list[Checkpoint] = []
    timelines: list[Timeline] = []
    findings: list[Finding] = []


class Latest(msgspec.Struct, frozen=True):
    number: Count
