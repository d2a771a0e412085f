"""Whether a checkpoint commits, blocks training, or goes on as a pre-copy. Nothing here acts.

When the dirty rows do not fit the lane, a rank ships what does and training goes on: a pre-copy.
The checkpoint closes at a later step, when the rest fits. If rows change faster than they are
shipped, that step never comes, and training blocks instead.
"""

from enum import Enum, auto
from typing import NamedTuple

_SHRINKING = 0.8
"""A pre-copy converges while each round leaves at most this share of the round before."""


class Action(Enum):
    COMMIT = auto()
    BLOCK = auto()
    PRECOPY = auto()


class History(NamedTuple):
    """What a rank remembers of its earlier attempts."""

    backlog: int | None = None
    """During a pre-copy, the bytes that did not fit at its last attempt."""
    diverged: bool = False
    """True if the last pre-copy failed to converge, so that the next is not tried."""


class Vote(NamedTuple):
    """A rank's view after it has staged what fits. The verdict has what any rank's vote has."""

    unfinished: bool
    diverges: bool
    store_failing: bool


def vote(history: History, backlog: int | None, store_failing: bool) -> Vote:
    """`backlog` is None if the whole checkpoint fits, and else the bytes that it needs."""
    if backlog is None:
        return Vote(False, False, store_failing)
    if history.backlog is None:
        return Vote(True, history.diverged, store_failing)
    return Vote(True, backlog > _SHRINKING * history.backlog, store_failing)


def decide(verdict: Vote, periodic: bool) -> Action:
    """A periodic checkpoint never blocks on a store that is known to be failing."""
    if not verdict.unfinished:
        return Action.COMMIT
    if not periodic or (verdict.diverges and not verdict.store_failing):
        return Action.BLOCK
    return Action.PRECOPY


def remember(
    history: History, own: Vote, backlog: int, capacity: int, periodic: bool, committed: bool
) -> History:
    diverged = own.diverges and backlog > capacity if periodic else history.diverged
    return History(None if committed else backlog, diverged)
