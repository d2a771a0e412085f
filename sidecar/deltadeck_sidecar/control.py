"""The control socket: a thread for each trainer that connects."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from deltadeck.errors import ConfigError, DeltaDeckError, StagingError
from deltadeck.staging import protocol
from deltadeck.staging.protocol import Attach, Drain, Progress, Refusal, Report
from deltadeck_sidecar.admission import Admission
from deltadeck_sidecar.lanes import Lanes

log = logging.getLogger("deltadeck.sidecar")

_POLL_SECONDS = 0.02
_STUCK_SECONDS = 3.0
"""After this long with no upload finished, the next trainer's settings are tried."""


class Control:
    def __init__(
        self, lanes: Lanes, admission: Admission, restart: Callable[[dict[str, str]], None] | None
    ) -> None:
        """Only a trainer's child has `restart`, which starts it again with other settings.

        Such a sidecar talks only to its own user.
        """
        self._lanes, self._admission, self._restart = lanes, admission, restart

    def serve(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            if self._restart and not protocol.is_our_user(connection):
                connection.close()
            else:
                threading.Thread(target=self._converse, args=(connection,), daemon=True).start()

    def _converse(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            try:
                request = _receive(connection)
                if isinstance(request, Drain):
                    self._drain(connection, request)
                elif isinstance(request, Attach):
                    self._admit(connection, request)
                    self._host(connection, request)
            except DeltaDeckError as error:
                connection.send(protocol.encode(_refusal(error)))
            finally:
                self._lanes.release(connection)

    def _drain(self, connection: socket.socket, request: Drain) -> None:
        pending, since = 0, time.monotonic()
        while (report := self._lanes.leftovers()).pending:
            if report.pending != pending:
                pending, since = report.pending, time.monotonic()
            stuck = report.error or time.monotonic() - since > _STUCK_SECONDS
            if stuck and self._restart and request.environment is not None:
                self._restart(request.environment)
            connection.send(protocol.encode(report))
            time.sleep(_POLL_SECONDS)

    def _admit(self, connection: socket.socket, request: Attach) -> None:
        """The trainer hears from us meanwhile, so it blames a slow store and not its sidecar."""
        with ThreadPoolExecutor(1, "admission") as pool:
            checking = pool.submit(self._admission.check, request)
            while not wait([checking], 0.25).done:
                connection.send(protocol.encode(Report(0, self._lanes.directives)))
            checking.result()

    def _host(self, connection: socket.socket, request: Attach) -> None:
        lanes = self._lanes
        while not (grant := lanes.grant(request, connection)):
            connection.send(protocol.encode(lanes.leftovers()))
            time.sleep(_POLL_SECONDS)
        socket.send_fds(connection, [protocol.encode(grant)], [lanes.handle])
        lanes.open_reports(request.lane)
        log.info("rank %d (%s) has lane %d", request.rank, request.device, request.lane)
        while isinstance(progress := _receive(connection), Progress):
            lanes.note_progress(request.lane, connection, progress)


def _refusal(error: DeltaDeckError) -> Refusal:
    reason = str(error)[:2000]
    if isinstance(error, StagingError):
        return Refusal(reason)
    return Refusal(reason, "config" if isinstance(error, ConfigError) else "store")


def _receive(connection: socket.socket) -> protocol.Request | None:
    data = connection.recv(protocol.MAX_MESSAGE_BYTES)
    return protocol.decode_request(data) if data else None
