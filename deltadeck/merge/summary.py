"""What the operator is told of a store, by the sidecar and by each merge."""

from deltadeck.reports import CheckpointSummary
from deltadeck.store.catalog.catalog import Catalog

_NEWEST, _TAGGED, _TAG_CHARACTERS = 5, 10, 1200


def newest_checkpoints(catalog: Catalog) -> list[CheckpointSummary]:
    """The newest few checkpoints and those with tags, in what a termination message can hold."""
    tags: dict[int, list[str]] = {}
    room = _TAG_CHARACTERS
    for name, point in sorted(catalog.tags.items(), key=lambda tag: tag[1], reverse=True):
        room -= len(name.encode()) + 3
        if room >= 0 and catalog.in_lineage(point):
            tags.setdefault(catalog.checkpoint(point).step, []).append(name)
    lineage = catalog.lineage()
    shown = {*list(tags)[:_TAGGED], *(checkpoint.step for checkpoint in lineage[-_NEWEST:])}
    return [
        CheckpointSummary(
            c.step, c.time, sorted(tags.get(c.step, [])), c.keep, catalog.finite(c.point)
        )
        for c in lineage
        if c.step in shown
    ]


def stored_bytes(catalog: Catalog) -> int:
    """The bytes of the listed checkpoints, and of the garbage that is not deleted yet."""
    ledger = catalog.ledger
    garbage = sum(entry.size for entry in ledger.garbage if entry.key in catalog.found.listing)
    fresh = catalog.those(lambda point: point > ledger.frontier)
    return ledger.stored + garbage + sum(checkpoint.written for checkpoint in fresh)
