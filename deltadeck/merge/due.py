"""When a merge is worth starting. The sidecar decides this, since the operator cannot."""

from typing import NamedTuple

from deltadeck.store.catalog.catalog import Catalog

DEFAULT_BOUND = 1.5
MAX_FRESH_CHECKPOINTS = 16
"""Even with nothing to fold, merges must apply retention and keep the catalog short."""
_FRESH_STATES, _FRESH_BYTES = 3, 32 << 20
"""Checkpoints that have written more than both of these wait no longer for retention."""


class Backlog(NamedTuple):
    """What has piled up since the last merge. It is worked out from the roots alone."""

    checkpoints: int
    written: int
    size: int
    """Bytes of the state."""
    deltas: int
    """Bytes of deltas that a restore reads, at most: later whole blocks may hide some."""


def backlog_of(catalog: Catalog) -> Backlog:
    head, frontier = catalog.find(), catalog.ledger.frontier
    recent = catalog.those(lambda point: point >= frontier)
    fresh = [checkpoint for checkpoint in recent if checkpoint.point > frontier]
    deltas = sum(c.deltas for c in recent if c.point.timeline == head.point.timeline)
    return Backlog(len(fresh), sum(c.written for c in fresh), head.size, deltas)


def merge_due(backlog: Backlog, bound: float | None = None) -> bool:
    """The bound is applied to the whole model: one small table is not worth a Job."""
    checkpoints, written, size, deltas = backlog
    return checkpoints > 0 and (
        checkpoints >= MAX_FRESH_CHECKPOINTS
        or written > max(_FRESH_STATES * size, _FRESH_BYTES)
        or size + deltas > (bound or DEFAULT_BOUND) * size
    )
