"""A Checkpointer's `cache`: where the node's copy is, and this rank's hold on it."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from deltadeck import settings
from deltadeck.errors import ConfigError
from deltadeck.log import log
from deltadeck.mirror.node.copy import TROUBLE, NodeCopy, Place, remove_unused
from deltadeck.mirror.node.reading import CopyReader
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.keys import Point


class Cache:
    """Only a writer fills its copy. A reader may be at an old step of a run that is alive."""

    def __init__(self, place: Place, uri: str) -> None:
        self._place, self._uri = place, uri
        self._claimed = False
        self._own: NodeCopy | None = None

    @classmethod
    def of(cls, given: object, uri: str, in_pod: bool, writer: bool) -> "Cache | None":
        if not isinstance(given, str | os.PathLike | None) or "://" in str(given):
            raise ConfigError(f"cache is {given!r}; give a folder on this machine's own disk")
        injected = os.environ.get(settings.CACHE)
        if in_pod and writer and given and not injected:
            log.warning("cache=%s is not kept: the sidecar cannot see it; set spec.cache", given)
        folder = injected if in_pod else given or injected
        return cls(Place.of(folder, in_pod), uri) if folder else None

    def claim(self, rank: int, cleanup: ExitStack) -> Path | None:
        """Call before the ranks meet, so that none removes another's copy. Returns the folder."""
        try:
            cleanup.enter_context(NodeCopy.of(self._place, self._uri, rank, 1).claim())
        except TROUBLE as error:
            log.warning("cannot keep a copy in %s: %s", self._place.folder, error)
            return None
        self._claimed = True
        return self._place.folder

    def begin(self, rank: int, lanes: int) -> None:
        """Call once all ranks have made their claims."""
        if self._claimed:
            self._own = NodeCopy.of(self._place, self._uri, rank, lanes)
            with suppress(OSError):
                remove_unused(self._place)

    def open(self, store: Store, point: Point) -> CopyReader:
        return CopyReader(self._place, self._own, store, point)
