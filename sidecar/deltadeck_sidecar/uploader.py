"""The sidecar's end of a lane: uploads its slots in parallel, and frees them in order."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import tenacity

from deltadeck.errors import DeltaDeckError, Superseded
from deltadeck.staging import protocol
from deltadeck.staging.arena import Ring, Slot, Word
from deltadeck.staging.protocol import CommitNote, Note, PartNote
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.commits import CommitEncoder
from deltadeck.store.format import extents, records
from deltadeck_sidecar import nans
from deltadeck_sidecar.budget import UploadBudget
from deltadeck_sidecar.keeper import Keeper

log = logging.getLogger("deltadeck.sidecar")


_THREADS = 4


class Uploader:
    """Each lane has its own threads, so a busy one does not hold up the others."""

    def __init__(
        self,
        store: Store,
        ring: Ring,
        budget: UploadBudget,
        on_change: Callable[[bool], None],
        keeper: Keeper | None = None,
    ) -> None:
        """`on_change` is called after each slot or failure, with whether it was a commit."""
        self.ring, self.keeper = ring, keeper
        self._store, self._budget, self._on_change = store, budget, on_change
        self._errors: dict[int, str] = {}
        self._values = nans.ValueWatch(store)
        self.durable: tuple[CommitNote, float] | None = None
        self.checkpoints = self.written_bytes = 0
        self._encoder = CommitEncoder()
        self._wakeup = threading.Event()
        self._closed = False
        self._pool = ThreadPoolExecutor(_THREADS, "upload")
        self._thread = threading.Thread(target=self._run, name="lane", daemon=True)
        self._thread.start()

    @property
    def error(self) -> str | None:
        if self.ring.words[Word.SUPERSEDED]:
            return str(timeline.superseded(self._store.uri))
        return next(iter(self._errors.copy().values()), None)

    def wake(self) -> None:
        self._wakeup.set()

    def close(self) -> None:
        """For a drained lane. On return its memory may be put to another use."""
        self._closed = True
        self._wakeup.set()
        self._thread.join()
        if self.keeper:
            self.keeper.close()

    def _run(self) -> None:
        words = self.ring.words
        position = words[Word.TAIL]
        queue: deque[tuple[Slot, Note, Future[list[nans.BadChunk]] | None]] = deque()
        while True:
            self._wakeup.clear()
            if self._closed:
                break
            while position < words[Word.HEAD]:
                slot = self.ring.read(position)
                note, upload = protocol.decode_note(slot.note), None
                if isinstance(note, PartNote):
                    upload = self._pool.submit(self._upload, slot, note)
                    upload.add_done_callback(lambda _: self._wakeup.set())
                queue.append((slot, note, upload))
                position = slot.end
            if not queue or (queue[0][2] and not queue[0][2].done()):
                self._wakeup.wait(0.5)
                continue
            slot, note, upload = queue.popleft()
            if upload and isinstance(note, PartNote):
                self._persist(slot, self._values.add_part, note.key, upload.result())
            elif isinstance(note, CommitNote):
                self._commit(slot, note)
            # Freed only once durable: a restarted sidecar replays this slot.
            words[Word.TAIL] = slot.end
            self._on_change(upload is None)
        self._pool.shutdown()

    def _upload(self, slot: Slot, note: PartNote) -> list[nans.BadChunk]:
        """Store a data object. Returns its chunks that are not finite."""
        if self.ring.words[Word.SUPERSEDED]:
            return []
        for chunk in note.chunks:
            extents.seal(
                note.key, slot.payload, chunk.offset, chunk.count, chunk.width, chunk.sparse
            )
        if self.keeper:
            self.keeper.add_part(note, slot.payload, lambda: self.ring.words[Word.TAIL] < slot.end)
        bad_chunks = nans.scan(note, slot.payload)
        self._persist(slot, self._put, note.key, slot.payload)
        self.written_bytes += len(slot.payload)
        return bad_chunks

    def _put(self, key: str, data: memoryview) -> None:
        with self._budget.spending(len(data)):  # For one try, so that a failing lane holds none.
            self._store.put(key, data)

    def _commit(self, slot: Slot, note: CommitNote) -> None:
        if self.ring.words[Word.SUPERSEDED]:
            return
        limit = records.MAX_RECORD_BYTES
        spilled = (self._persist(slot, self._store.get, key, limit) for key in note.spilled)
        record = b"".join([*spilled, slot.payload])
        self._persist(slot, self._values.commit, note.point, note.rank, record)
        try:
            size = self._persist(
                slot,
                timeline.commit,
                self._store,
                note.point,
                note.rank,
                record,
                note.stamp,
                self._encoder,
            )
        except Superseded:
            # In the arena and before the slot is freed, so no wait can mistake this for success.
            self.ring.words[Word.SUPERSEDED] = 1
            return
        if self.keeper:
            self.keeper.add_commit(note, record)
        self.ring.words[Word.METADATA_BYTES] += size
        self.ring.words[Word.LAST_METADATA_BYTES] = size
        self.durable = note, time.time()
        self.ring.set_step(Word.DURABLE_STEP, note.step)
        self.checkpoints += 1
        self.written_bytes += size

    def _persist[Result](
        self, slot: Slot, write: Callable[..., Result], *arguments: object
    ) -> Result:
        """Write until it works. The slot stays meanwhile, which is what holds the trainer back."""

        def report(state: tenacity.RetryCallState) -> None:
            error = str(state.outcome and state.outcome.exception())
            if not self._errors:
                log.info("will keep trying: %s", error)
            self._errors[slot.end] = error
            self._on_change(False)

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_is_transient),
                wait=tenacity.wait_exponential(0.1, max=2),
                before_sleep=report,
            )(write, *arguments)
        finally:
            self._errors.pop(slot.end, None)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, DeltaDeckError) and not isinstance(error, Superseded)
