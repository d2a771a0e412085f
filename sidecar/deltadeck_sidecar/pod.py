"""An injected sidecar's files: what the resource asks, whether the pod stops, the last report."""

import logging
import os
import socket
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deltadeck import settings
from deltadeck.errors import StagingError
from deltadeck.reports import Directives, StopReport
from deltadeck.staging import protocol

log = logging.getLogger("deltadeck.sidecar")


class PodFiles:
    def __init__(self, staging: Path, directives: Path | None) -> None:
        self._staging, self._directives = staging, directives
        self._reported: StopReport | None = None

    def open_staging(self) -> tuple[int, socket.socket]:
        """The arena is reached only through the socket, which any user of the pod may open."""
        folder = self._staging
        address, listener = folder / protocol.SOCKET_FILE, protocol.new_socket()
        try:
            arena = os.open(folder / protocol.ARENA_FILE, os.O_RDWR | os.O_CREAT, 0o600)
            # The kubelet also runs the hook that makes this file when it restarts only us.
            (folder / protocol.STOPPING_FILE).unlink(missing_ok=True)
            address.unlink(missing_ok=True)
            listener.bind(str(address))
            address.chmod(0o666)
        except OSError as error:
            raise StagingError(f"cannot use {folder} for staging: {error}") from error
        listener.listen()
        return arena, listener

    def directives(self, current: Directives) -> Directives:
        """What is asked now. A file that cannot be read changes nothing."""
        path = self._directives
        try:
            text = path.read_bytes().strip() if path and path.exists() else b""
            current = msgspec.json.decode(text or b"{}", type=Directives)
        except (OSError, msgspec.DecodeError) as error:
            log.debug("cannot read %s: %s", path, error)
        return replace(current, stop=(self._staging / protocol.STOPPING_FILE).exists())

    def report(self, report: StopReport) -> None:
        """Keep the termination message up to date, since we may be killed at any moment."""
        path = os.environ.get(settings.REPORT)
        if path and report != self._reported:
            self._reported = report
            try:
                Path(path).write_bytes(msgspec.json.encode(report))
            except OSError as error:
                log.warning("cannot write the termination message: %s", error)
