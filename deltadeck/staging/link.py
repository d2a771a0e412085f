"""A trainer's connection to its sidecar, kept up across the sidecar's restarts."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import tenacity
from msgspec.structs import replace

from deltadeck.errors import ConfigError, DeltaDeckError, StagingError, StoreError
from deltadeck.log import log
from deltadeck.reports import Directives
from deltadeck.staging import hosts, protocol
from deltadeck.staging.protocol import Attach, Drain, Grant, Progress, Refusal, Report

_ANSWER_SECONDS = 30.0
_REFUSALS = {"staging": StagingError, "store": StoreError, "config": ConfigError}
RESTART_EXIT_CODE = 75
"""Of a trainer that was told to exit because another of its group has failed."""


class Link:
    """Gets a lane, then follows the sidecar's reports on a thread of its own."""

    def __init__(
        self, host: hosts.Host, request: Attach, timeout: float, on_stop: Callable[[], None]
    ) -> None:
        """`on_stop` is called once, on any thread, if the pod is stopping."""
        self._host, self._timeout, self._on_stop = host, timeout, on_stop
        self._told_to_stop = False
        self._answer_seconds = min(timeout, _ANSWER_SECONDS)
        self._progress = Progress()
        self._closed = threading.Event()
        self.news = threading.Event()
        """Set at each report."""
        self.error: str | None = None
        self.connected = True
        """If not, `error` is about the sidecar and not about the store."""
        for address in host.predecessors():
            # A sidecar that takes up our settings hangs up before it is done, so ask twice.
            for drain in (Drain(hosts.store_settings()), Drain()):
                with suppress(OSError), closing(hosts.dial(address)) as connection:
                    self._ask(connection, drain)
        self._socket, self.grant, self.arena = self._attach(request)
        self.directives = self.grant.directives
        self.request = replace(request, generation=self.grant.generation)
        self._thread = threading.Thread(target=self._follow, name="deltadeck-link", daemon=True)
        self._thread.start()

    def note(self, **figures: object) -> None:
        """Set fields of the `Progress` that the next `tell` sends."""
        self._progress = replace(self._progress, **figures)

    def tell(self, **figures: object) -> None:
        """Wake the sidecar. This never blocks: the sidecar also looks by itself."""
        if figures:
            self.note(**figures)
        with suppress(OSError):
            flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
            self._socket.send(protocol.encode(self._progress), flags)

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._thread is not threading.current_thread():
            self._thread.join(1)
        self._socket.close()

    def forget(self) -> None:
        """In a forked child: held open, the socket would hide the trainer's death."""
        self._socket.close()
        self._host.forget()

    def _attach(self, request: Attach) -> tuple[socket.socket, Grant, int]:
        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OSError),
            stop=tenacity.stop_after_delay(self._answer_seconds)
            | tenacity.stop_when_event_set(self._closed),
            wait=tenacity.wait_exponential(0.05, max=0.5),
            retry_error_callback=self._unanswered,
        ):
            with attempt:
                connection = self._host.connect()
                try:
                    grant, arena = self._ask(connection, request)
                except BaseException:
                    connection.close()
                    raise
        connection.settimeout(None)
        return connection, grant, arena

    def _unanswered(self, state: tenacity.RetryCallState) -> None:
        cause = state.outcome and state.outcome.exception()
        raise StagingError(
            f"the sidecar ({self._host.name}) did not answer in {self._answer_seconds:g} s"
            f" ({cause}); see its log"
        )

    def _ask(self, connection: socket.socket, request: Attach | Drain) -> tuple[Grant, int]:
        """Send a request, and sit out the reports while an earlier trainer's slots drain."""
        connection.settimeout(self._answer_seconds)
        connection.send(protocol.encode(request), socket.MSG_NOSIGNAL)
        pending, since = -1, time.monotonic()
        while True:
            data, handles, _, _ = socket.recv_fds(connection, protocol.MAX_MESSAGE_BYTES, 1)
            if not data:
                raise ConnectionResetError("it hung up")
            reply = protocol.decode_reply(data)
            if isinstance(reply, Grant):
                if not handles:
                    raise protocol.misunderstood("sidecar", "a grant with no arena")
                os.set_inheritable(handles[0], False)
                return reply, handles[0]
            if isinstance(reply, Refusal):
                raise _REFUSALS[reply.cause](reply.reason)
            if reply.pending != pending:
                pending, since = reply.pending, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                delayed = (
                    "the last checkpoint of the trainer before is still not stored"
                    if pending
                    else "the sidecar is still trying the store"
                )
                raise StoreError(f"{delayed}: {reply.error or 'the store does not answer'}")

    def _follow(self) -> None:
        self._obey(self.directives)
        while not self._closed.is_set():
            try:
                report = protocol.decode_reply(self._socket.recv(protocol.MAX_MESSAGE_BYTES))
            except (OSError, StagingError):  # A hang-up, too, is no message.
                report = None
            if isinstance(report, Report):
                self._obey(report.directives)
                self._set_error(report.error)
            elif not self._closed.is_set():
                self.connected = False
                self._set_error("the sidecar has stopped")
                self._reattach()
            self.news.set()
        self._socket.close()  # It may be newer than `close`, and would keep the sidecar alive.

    def _obey(self, directives: Directives) -> None:
        if self.grant.generation <= directives.exit_generation:
            log.warning("another trainer of the group has failed; exiting, to restart with it")
            os._exit(RESTART_EXIT_CODE)  # The main thread may hang in a collective.
        self.directives = directives
        if directives.stop and not self._told_to_stop:
            self._told_to_stop = True
            self._on_stop()

    def _reattach(self) -> None:
        self._socket.close()  # A sidecar that still lives gives the lane only to one connection.
        try:
            connection, grant, arena = self._attach(self.request)
        except (DeltaDeckError, ValueError) as error:
            if not self._closed.is_set():
                self._set_error(str(error))
                self._closed.wait(1)
            return
        os.close(arena)
        self._socket, self.connected = connection, True
        self._obey(grant.directives)
        self._set_error(None)
        self.tell()

    def _set_error(self, error: str | None) -> None:
        if error and not self.error:
            log.warning("checkpoints are not being stored: %s", error)
        elif self.error and not error:
            log.warning("checkpoints are being stored again")
        self.error = error
