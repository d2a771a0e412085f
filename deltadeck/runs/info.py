"""A checkpoint as users see it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format.records import Checkpoint


@dataclass(frozen=True)
class CheckpointInfo:
    """One listed checkpoint of a run."""

    step: int
    time: datetime
    bytes: int
    """All that the trainers stored for it: rows, Python values and metadata."""
    kept: bool
    """Whether it stays until it is released. A tag or a good metric may retain it besides."""
    metrics: dict[str, float]
    tags: list[str]
    finite: bool
    """False if a tensor holds a NaN, or an infinity where the first checkpoint had none."""
    model_bytes: int
    """The size of the whole state."""
    timeline: int
    """Counts the times that trainers have started on the store."""
    abandoned: bool
    """Whether a rollback has left it behind."""


def describe(catalog: Catalog, checkpoints: Iterable[Checkpoint]) -> list[CheckpointInfo]:
    """Saves of one step share their tags, since a listing shows only the last of them."""

    def identity(checkpoint: Checkpoint) -> object:
        return checkpoint.step if catalog.in_lineage(checkpoint.point) else checkpoint.point

    tags = defaultdict(list)
    for name, point in sorted(catalog.tags.items()):
        tags[identity(catalog.checkpoint(point))].append(name)
    return [
        CheckpointInfo(
            step=checkpoint.step,
            time=datetime.fromtimestamp(checkpoint.time, UTC),
            bytes=checkpoint.written,
            kept=checkpoint.keep,
            metrics=dict(checkpoint.metrics),
            tags=list(tags[identity(checkpoint)]),
            finite=catalog.finite(checkpoint.point),
            model_bytes=checkpoint.size,
            timeline=checkpoint.point.timeline,
            abandoned=not catalog.in_lineage(checkpoint.point),
        )
        for checkpoint in checkpoints
    ]
