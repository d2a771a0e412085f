"""The arena's owner: allocates it, divides it into lanes, and grants those to trainers."""

import mmap
import os
import socket
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from deltadeck.errors import StagingError
from deltadeck.mirror.node.copy import Place
from deltadeck.reports import Directives, LaneStatus, StopReport
from deltadeck.staging import arena, protocol
from deltadeck.staging.arena import PAGE, Ring, Word
from deltadeck.staging.protocol import Attach, Grant, Progress, Report
from deltadeck.store.backends.interface import Store
from deltadeck.units import format_size
from deltadeck_sidecar.budget import UploadBudget
from deltadeck_sidecar.keeper import Keeper
from deltadeck_sidecar.uploader import Uploader

_LANES, _GRANTS = range(2)
"""The words of the arena's header: how it is divided, and the last generation given out."""


@dataclass
class Tenant:
    """The trainer that holds a lane, or last held it."""

    request: Attach
    connection: socket.socket | None
    progress: Progress = field(default_factory=Progress)
    step: int = 0
    stepped: float = field(default_factory=time.monotonic)
    attached: float = field(default_factory=time.monotonic)
    granted: bool = False
    """True once its `Grant` has been sent, which no report may overtake."""


class Lanes:
    def __init__(
        self,
        store: Store,
        handle: int,
        size: int,
        on_commit: Callable[[], None],
        cache: Place | None = None,
    ) -> None:
        try:
            # Up front, so that the pages are charged to us, and a shortage is not a later SIGBUS.
            os.posix_fallocate(handle, 0, size)
        except OSError as error:
            raise StagingError(
                f"too little shared memory for an arena of {format_size(size)}: {error.strerror}"
            ) from error
        self.handle = handle
        self.directives = Directives()
        self.tenants: dict[int, Tenant] = {}
        self.uploaders: list[Uploader] = []
        self.restores: dict[int, int] = {}
        self.restored_bytes: dict[int, Counter[str]] = defaultdict(Counter)
        """For each lane, what its restores have read from the "cache" and from the "store"."""
        self._store, self._on_commit, self._cache = store, on_commit, cache
        self._allocated, self._budget = size, UploadBudget()
        # A trainer's child gets a longer file, into which the trainer lets its lane grow.
        self._memory = memoryview(mmap.mmap(handle, os.fstat(handle).st_size))
        self._words = self._memory[:PAGE].cast("Q")
        self._lock = threading.Lock()
        if self._words[_LANES]:
            self._divide(self._words[_LANES])

    def pending(self) -> int:
        return sum(uploader.ring.pending for uploader in self.uploaders)

    def finish_copies(self, timeout: float) -> None:
        """Let the node's copies catch up, for this long at most."""
        deadline = time.monotonic() + timeout
        for keeper in filter(None, (uploader.keeper for uploader in self.uploaders)):
            keeper.close(deadline)

    def attached(self) -> bool:
        return any(map(self._holder, self.tenants.copy()))

    def leftovers(self) -> Report:
        """What departed trainers handed over and is not yet durable."""
        left = [u for lane, u in enumerate(self.uploaders) if not self._holder(lane)]
        error = next((uploader.error for uploader in left if uploader.error), None)
        return Report(sum(uploader.ring.pending for uploader in left), self.directives, error)

    def grant(self, request: Attach, connection: socket.socket) -> Grant | None:
        """Give a trainer its lane. None until the trainers before it have drained."""
        if not request.lane < request.lanes:
            raise StagingError(f"there is no lane {request.lane} among {request.lanes}")
        allocated = arena.lane_size(self._allocated, request.lanes)
        size = arena.lane_size(len(self._memory), request.lanes)
        with self._lock:
            redivide = request.lanes != len(self.uploaders)
            others = range(len(self.uploaders)) if redivide else [request.lane]
            if any(map(self._holder, others)):
                raise StagingError(
                    "another Checkpointer is using this pod's sidecar; close it first, or put all"
                    " the state in one"
                )
            if request.generation is None:
                if self.leftovers().pending:
                    return None
                if redivide:
                    self._redivide(request.lanes)
                self._words[_GRANTS] += 1
                words = self.uploaders[request.lane].ring.words
                for word in set(Word) - {Word.HEAD, Word.TAIL, Word.LAP_END}:
                    words[word] = 0
                words[Word.GENERATION] = self._words[_GRANTS]
            elif redivide or (
                self.uploaders[request.lane].ring.words[Word.GENERATION] != request.generation
            ):
                raise StagingError("the sidecar has given this trainer's lane to another")
            self.tenants[request.lane] = Tenant(request, connection)
            generation = self.uploaders[request.lane].ring.words[Word.GENERATION]
        return Grant(PAGE + request.lane * size, size, allocated, generation, self.directives)

    def open_reports(self, lane: int) -> None:
        """Call once the lane's grant is sent. The directives may have changed since it was made."""
        if tenant := self.tenants.get(lane):
            tenant.granted = True
            self._report(lane, False)

    def note_progress(self, lane: int, connection: socket.socket, progress: Progress) -> None:
        with self._lock:
            tenant = self.tenants.get(lane)
            if tenant is None or tenant.connection is not connection:
                return  # A late message from a trainer whose lane has gone to another.
            first = tenant.progress.restored_step is None and tenant.request.generation is None
            if first and progress.restored_step:
                self.restores[lane] = self.restores.get(lane, 0) + 1
            for source, size in progress.restored_bytes.items() if first else ():
                self.restored_bytes[lane][source] += size
            tenant.progress = progress
            self.uploaders[lane].wake()

    def release(self, connection: socket.socket) -> None:
        with self._lock:
            for lane, tenant in self.tenants.items():
                if tenant.connection is connection:
                    tenant.connection = None
                    self.uploaders[lane].wake()

    def direct(self, directives: Directives) -> None:
        if directives != self.directives:
            self.directives = directives
            for lane in self.tenants.copy():
                self._report(lane, False)

    def statuses(self) -> list[LaneStatus]:
        with self._lock:
            return [self._status(lane, tenant) for lane, tenant in sorted(self.tenants.items())]

    def stop_report(self) -> StopReport:
        """How far the trainers got, and how much of that is stored."""
        uploaders = self.uploaders
        steps = [step for u in uploaders if (step := u.ring.step(Word.STEP)) is not None]
        stored = [u.ring.step(Word.DURABLE_STEP) for u in uploaders]
        durable = None if None in stored else min((s or 0 for s in stored), default=None)
        times = [u.durable[1] for u in uploaders if u.durable and u.durable[0].step == durable]
        return StopReport(max(steps, default=None), durable, max(times, default=None))

    def _status(self, lane: int, tenant: Tenant) -> LaneStatus:
        uploader = self.uploaders[lane]
        words = uploader.ring.words
        if words[Word.STEP] != tenant.step or words[Word.EVALUATING]:
            tenant.step, tenant.stepped = words[Word.STEP], time.monotonic()
        durable = uploader.durable
        return LaneStatus(
            lane=lane,
            rank=tenant.request.rank,
            device=tenant.request.device,
            attached=tenant.connection is not None,
            step=uploader.ring.step(Word.STEP),
            restored_step=tenant.progress.restored_step,
            idle_seconds=time.monotonic() - tenant.stepped,
            interval_seconds=tenant.progress.interval_seconds,
            durable_step=durable[0].step if durable else None,
            durable_time=durable[1] if durable else None,
            pending_bytes=uploader.ring.pending,
            error=uploader.error or tenant.progress.error,
            generation=words[Word.GENERATION],
            attached_seconds=time.monotonic() - tenant.attached,
            stall_seconds=tenant.progress.stall_seconds,
            wanted_arena_bytes=tenant.progress.wanted_arena_bytes,
        )

    def _holder(self, lane: int) -> socket.socket | None:
        """The lane's connection, unless the trainer is dead, even if no thread has noticed yet."""
        tenant = self.tenants.get(lane)
        connection = tenant.connection if tenant else None
        return connection if connection and not protocol.hung_up(connection) else None

    def _redivide(self, lanes: int) -> None:
        for uploader in self.uploaders:
            uploader.close()
        self.tenants.clear()
        self._words[_LANES] = 0
        size = arena.lane_size(len(self._memory), lanes)
        for start in range(PAGE, PAGE + lanes * size, size):
            self._memory[start : start + PAGE] = bytes(PAGE)
        self._words[_LANES] = lanes
        self._divide(lanes)

    def _divide(self, lanes: int) -> None:
        size = arena.lane_size(len(self._memory), lanes)
        self.uploaders = [
            Uploader(
                self._store,
                Ring(self._memory[PAGE + lane * size :][:size]),
                self._budget,
                partial(self._report, lane),
                self._cache and Keeper(self._cache, self._store, lanes),
            )
            for lane in range(lanes)
        ]

    def _report(self, lane: int, committed: bool) -> None:
        if committed:
            self._on_commit()
        tenant = self.tenants.get(lane)
        if tenant and tenant.granted and (connection := tenant.connection):
            uploader = self.uploaders[lane]
            report = Report(uploader.ring.pending, self.directives, uploader.error)
            with suppress(OSError):
                connection.send(protocol.encode(report), socket.MSG_DONTWAIT)
