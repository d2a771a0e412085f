"""`deltadeck.Run`: a store's checkpoints, from any process."""

from collections.abc import Generator
from datetime import timedelta
from typing import SupportsFloat

from deltadeck.errors import ConfigError, NoCheckpoint
from deltadeck.runs.follower import Follower
from deltadeck.runs.info import CheckpointInfo, describe
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog import labels
from deltadeck.store.catalog.catalog import Catalog, check_step, with_catalog
from deltadeck.units import parse_duration, parse_metrics

Step = int | str | None
DEFAULT_HOLD = "30m"
DEFAULT_POLL = "2s"


class Run:
    """Lists, labels and follows the checkpoints in a store, whether a trainer is running or not.

    Wherever a step is taken, so is a tag, "best", or None for the newest checkpoint.
    """

    def __init__(self, uri: Uri) -> None:
        self._store = open_store(uri)
        self.uri = self._store.uri

    def __repr__(self) -> str:
        return f"Run({self.uri!r})"

    def checkpoints(self, *, abandoned: bool = False) -> list[CheckpointInfo]:
        """The checkpoints, oldest first. With `abandoned`, also those that a rollback left."""
        return with_catalog(
            self._store, lambda c: describe(c, c.everything() if abandoned else c.lineage())
        )

    def checkpoint(self, step: Step = None) -> CheckpointInfo:
        """One checkpoint. It raises `NoCheckpoint` if the store does not list it."""
        step = check_step(step)

        def find(catalog: Catalog) -> CheckpointInfo:
            found = catalog.find(step)
            saves = catalog.lineage() if catalog.in_lineage(found.point) else [found]
            return describe(catalog, [c for c in saves if c.step == found.step])[0]

        return with_catalog(self._store, find)

    def tag(self, name: str, step: Step = None) -> None:
        """Point a tag at a checkpoint, which is retained until the tag is moved or removed."""
        labels.tag(self._store, name, check_step(step))

    def untag(self, name: str) -> None:
        """Remove a tag. It raises `NoCheckpoint` if there is none of this name."""
        labels.check_name(name, "tag")
        tags = with_catalog(self._store, lambda catalog: catalog.tags)
        if name not in tags:
            known = f"its tags are {', '.join(sorted(tags))}" if tags else "it has none"
            raise NoCheckpoint(f"{self.uri} has no tag {name!r}; {known}")
        labels.untag(self._store, name)

    def record(self, /, step: Step, **metrics: SupportsFloat) -> None:
        """Add metrics to a checkpoint. One that it has already gets the new value."""
        if not metrics:
            raise ConfigError("there is no metric to record; give at least one, as auc=0.8")
        labels.edit(self._store, check_step(step), metrics=parse_metrics(metrics))

    def keep(self, step: Step) -> None:
        """Retain a checkpoint until it is released."""
        labels.edit(self._store, check_step(step), keep=True)

    def release(self, step: Step) -> None:
        """Leave a kept checkpoint to the run's retention, so that a later merge may drop it."""
        labels.edit(self._store, check_step(step), keep=False)

    def follow(
        self,
        name: str,
        *,
        hold: str | timedelta = DEFAULT_HOLD,
        poll: str | timedelta = DEFAULT_POLL,
        timeout: str | timedelta | None = None,
    ) -> Generator[CheckpointInfo, None, None]:
        """Each checkpoint in turn. One counts as done when the next is asked for.

        Args:
            name: The follower's place is stored under this name, and it goes on from there. From
                this call on, the checkpoints after that place are retained for it.
            hold: How long they still are once the follower has stopped or died.
            poll: How often to look for a new checkpoint.
            timeout: End when there has been no new one for this long. By default it never ends.
        """
        follower = Follower(self._store, name, parse_duration(hold, "hold"))
        patience = float("inf") if timeout is None else parse_duration(timeout, "timeout")
        return follower.start(parse_duration(poll, "poll"), patience)
