"""Keeps a lane's copy on the node, from the bytes that pass through the lane.

It has a thread of its own and holds no slot, so a slow or broken disk delays no checkpoint.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from deltadeck.mirror.node.copy import NodeCopy, Place
from deltadeck.mirror.node.updater import Updater
from deltadeck.staging.protocol import CommitNote, PartNote
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import extents, keys, records
from deltadeck.store.format.records import Commit

log = logging.getLogger("deltadeck.sidecar")

_MOST_WAITING = 4096
_MOST_COMMITS = 32
"""Work beyond these bounds is dropped. The copy then catches up from the store."""


class Keeper:
    def __init__(self, place: Place, store: Store, lanes: int) -> None:
        self._place, self._store, self._lanes = place, store, lanes
        self._updater: Updater | None = None
        self._work: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._commits = threading.Semaphore(_MOST_COMMITS)
        self._error: str | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="keeper", daemon=True)
        self._thread.start()

    @property
    def size(self) -> int:
        """The bytes that the copy takes on disk."""
        return self._updater.copy.used if self._updater else 0

    def add_part(self, note: PartNote, payload: memoryview, in_slot: Callable[[], bool]) -> None:
        """Take a sealed data object. `in_slot` says whether its slot is still not freed."""
        if self._work.qsize() < _MOST_WAITING:
            self._work.put(partial(self._add_part, note, payload, in_slot))

    def add_commit(self, note: CommitNote, record: bytes) -> None:
        if self._commits.acquire(blocking=False):
            self._work.put(partial(self._commit, note, record))

    def close(self, deadline: float = 0) -> None:
        """Let the copy catch up until then, at most."""
        self._closed = True
        self._work.put(None)
        self._thread.join(max(deadline - time.monotonic(), 0))

    def _run(self) -> None:
        for work in iter(self._work.get, None):
            try:
                work()
            except Exception as error:  # Whatever it is, it must not end the sidecar.
                if self._error is None:
                    log.warning("cannot keep the copy in %s: %s", self._place.folder, error)
                self._error = str(error)

    def _of(self, rank: int) -> Updater:
        if self._updater is None or self._updater.rank != rank:
            copy = NodeCopy.of(self._place, self._store.uri, rank, self._lanes)
            self._updater = Updater(copy, self._store, rank)
        return self._updater

    def _add_part(self, note: PartNote, payload: memoryview, in_slot: Callable[[], bool]) -> None:
        updater = self._of(keys.rank_of(note.key))
        shapes = [(c.offset, c.count, c.width, c.sparse) for c in note.chunks]

        def intact() -> bool:
            """A slot that was freed may have been filled again while it was copied."""
            return in_slot() or all(extents.is_sealed(note.key, payload, *own) for own in shapes)

        sizes = (extents.chunk_size(*own[1:]) for own in shapes)
        chunks = [(c.table, c.offset, size) for c, size in zip(note.chunks, sizes, strict=True)]
        updater.add_part(note.key, payload, chunks, intact)

    def _commit(self, note: CommitNote, record: bytes) -> None:
        self._commits.release()
        updater, key = self._of(note.rank), keys.commit(note.point, note.rank)
        updater.commit(note.point, records.decode("", key, record, Commit).state.shards)
        updater.fold(lambda: self._closed)
        self._error = None
