"""Listens on a port, with or without TLS, and runs one worker's event loop."""

import asyncio
import errno
import signal
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop

from deltadeck.errors import ConfigError
from deltadeck.log import log
from deltadeck.serve.http.connection import Connection
from deltadeck.serve.http.endpoint import Endpoint

SHUTDOWN_SECONDS = 10.0
_SWEEP_SECONDS = 1.0
_BACKLOG = 2048


class Certificate:
    """A TLS context that follows its files, as a mounted Secret's are renewed."""

    def __init__(self, chain: Path, key: Path | None) -> None:
        self._files = chain, key or chain
        self.context, self._seen = _context(), self._stamps()
        self._load()

    def renew(self) -> None:
        if (stamps := self._stamps()) != self._seen:
            self._seen = stamps
            try:
                self._load()
                log.info("using the renewed certificate in %s", self._files[0])
            except ConfigError as error:
                log.warning("keeping the last certificate: %s", error)

    def _load(self) -> None:
        try:
            for context in (_context(), self.context):  # A failure would leave ours half changed.
                context.load_cert_chain(*self._files, password="")
        except OSError as error:
            raise ConfigError(
                f"cannot use {self._files[0]} with the key in {self._files[1]}: {error}; give a"
                " PEM certificate chain and its private key, with no passphrase"
            ) from error

    def _stamps(self) -> list[tuple[int, int]] | None:
        with suppress(OSError):
            return [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, self._files)]
        return None


def _context() -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    return context


def bind(host: str, port: int, workers: int) -> list[list[socket.socket]]:
    """Listening sockets for each worker. The kernel spreads connections over the workers."""
    everywhere = host in ("", "::")
    try:
        found = socket.getaddrinfo(
            None if everywhere else host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        addresses = list({entry[4]: entry[0] for entry in found}.items())
        sockets: list[list[socket.socket]] = []
        for address, family in addresses:
            try:  # Alone, which finds out whether another server has the port.
                socket.create_server(address, family=family).close()
            except OSError as error:
                missing = error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
                if missing and (sockets or (address, family) != addresses[-1]):
                    continue  # This machine lacks one of IPv4 and IPv6.
                raise
            listen = partial(socket.create_server, address, family=family, backlog=_BACKLOG)
            sockets.append([listen(reuse_port=workers > 1) for _ in range(workers)])
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error}") from error
    return [list(own) for own in zip(*sockets, strict=True)]


def run(
    endpoint: Endpoint,
    sockets: list[socket.socket],
    certificate: Certificate | None,
    wanted: Callable[[], bool] = lambda: True,
) -> None:
    """Answer until SIGTERM or SIGINT, or until no longer `wanted`. Then finish what has begun."""

    async def serve() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        context = certificate.context if certificate else None
        servers = [
            await loop.create_server(
                lambda: Connection(endpoint), sock=sock, ssl=context, backlog=_BACKLOG
            )
            for sock in sockets
        ]
        while wanted() and not stop.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _SWEEP_SECONDS)
            now = time.monotonic()
            for connection in list(endpoint.connections):
                connection.check_progress(now)
            if certificate:
                certificate.renew()
        for server in servers:
            server.close()
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        for connection in list(endpoint.connections):
            connection.close_soon()
        while endpoint.connections and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for connection in list(endpoint.connections):
            connection.drop()

    uvloop.run(serve())
