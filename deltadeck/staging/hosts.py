"""Where a trainer's sidecar runs: beside it in a pod, or as its child."""

import ctypes
import os
import re
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from deltadeck import settings
from deltadeck.errors import StagingError
from deltadeck.staging import protocol
from deltadeck.staging.sizing import arena_size

_STORE_SETTINGS = re.compile(
    r"(DELTADECK|AWS|GOOGLE|AZURE|SSL_CERT|BOTO)_\w+|\w+_(proxy|PROXY|CA_BUNDLE)|HOME"
)


class Host(Protocol):
    name: str
    """The same for all trainers that share a sidecar."""

    def connect(self) -> socket.socket:
        """A connection to the sidecar. Raises OSError while there is none."""

    def predecessors(self) -> list[str]:
        """The addresses of other sidecars that may still hold a dead trainer's last checkpoint."""

    def stop(self, timeout: float) -> None:
        """Let go of the sidecar, waiting this long for it to finish."""

    def forget(self) -> None:
        """Close this process's handles, in a forked child."""


def dial(address: str) -> socket.socket:
    connection = protocol.new_socket()
    try:
        connection.settimeout(5)
        connection.connect(address)
        if address.startswith("\0") and not protocol.is_our_user(connection):
            raise PermissionError("the socket is another user's")
    except OSError:
        connection.close()
        raise
    return connection


def store_settings() -> dict[str, str]:
    """The environment variables that decide how this process reaches a store."""
    return {name: value for name, value in os.environ.items() if _STORE_SETTINGS.fullmatch(name)}


class PodHost:
    """An injected sidecar, which the kubelet restarts."""

    def __init__(self, folder: str) -> None:
        self._address = str(Path(folder, protocol.SOCKET_FILE))
        self.name = f"{os.environ.get(settings.POD) or socket.gethostname()}:{self._address}"

    def connect(self) -> socket.socket:
        return dial(self._address)

    def predecessors(self) -> list[str]:
        return []

    def stop(self, timeout: float) -> None:
        """It outlives the trainer."""

    def forget(self) -> None:
        """The connection is the only handle."""


class ChildHost:
    """A sidecar of our own, started again whenever it is found dead.

    Its arena is anonymous memory and its socket abstract, so neither outlasts the two processes,
    and the size of /dev/shm does not matter.
    """

    def __init__(self, uri: str, state_bytes: int, cache: Path | None = None) -> None:
        self._uri, self._size, self._cache = uri, arena_size(state_bytes), cache
        self._arena = os.fdopen(_anonymous_memory(), "r+b", buffering=0)
        self._arena.truncate(self._size.largest)
        self._process: subprocess.Popen[bytes] | None = None
        self.name = protocol.local_prefix(uri) + secrets.token_hex(8)

    def connect(self) -> socket.socket:
        if self._process is None or self._process.poll() is not None:
            with protocol.new_socket() as listener:
                listener.bind("\0" + self.name)
                listener.listen()
                handles = self._arena.fileno(), listener.fileno()
                self._process = subprocess.Popen(
                    [
                        *(sys.executable, "-P", "-m", "deltadeck_sidecar"),
                        *("--arena", str(self._size.initial), "--parent", str(os.getpid())),
                        *("--handles", *map(str, handles)),
                    ],
                    env=os.environ | _child_settings(self._uri, self._cache),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=handles,
                    # Or a signal to the trainer's group would end it before it had drained.
                    start_new_session=True,
                )
        return dial("\0" + self.name)

    def predecessors(self) -> list[str]:
        table = Path("/proc/net/unix").read_text(errors="replace")
        names = set(re.findall(rf"@({protocol.local_prefix(self._uri)}\w+)", table))
        return ["\0" + name for name in names - {self.name}]

    def stop(self, timeout: float) -> None:
        self._arena.close()
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)

    def forget(self) -> None:
        self._arena.close()
        self._process = None


def _anonymous_memory() -> int:
    # Through libc: a Python that was built against an old one, as conda's is, has no such call.
    close_on_exec = 1
    handle: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"deltadeck-arena", close_on_exec)
    if handle < 0:
        raise StagingError(f"cannot make shared memory: {os.strerror(ctypes.get_errno())}")
    return handle


def _child_settings(uri: str, cache: Path | None) -> dict[str, str]:
    return {
        settings.URI: uri,
        settings.CACHE: str(cache or ""),
        # It must find our packages where this process did, and not the script's neighbours.
        "PYTHONPATH": os.pathsep.join(path for path in sys.path[1:] if path),
        "OPENBLAS_NUM_THREADS": "1",
    }
