"""Worker processes, which answer lookups from the memory and the files of the one that refreshes.

The leader pickles each view for them. Its arrays are views of mapped files, and travel as the
names of those mappings. A worker answers once none of its lookups reads an earlier view.
"""

import io
import multiprocessing
import pickle
import signal
import socket
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltadeck.errors import DeltaDeckError
from deltadeck.mirror import files
from deltadeck.mirror.files import Handle, MappedFile
from deltadeck.serve.cache.memory import address
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import View
from deltadeck.serve.http import listener
from deltadeck.serve.http.endpoint import Endpoint
from deltadeck.serve.http.listener import Certificate
from deltadeck.serve.replica import Stats

_mappings: weakref.WeakValueDictionary[Handle, MappedFile] = weakref.WeakValueDictionary()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size and (mapped := files.file_of(value)):
            offset = address(value) - address(mapped.bytes())
            return _attach, (mapped.handle, offset, value.shape, value.dtype, value.strides)
        return NotImplemented


def _attach(handle: Handle, offset: int, shape: Any, dtype: Any, strides: Any) -> NDArray[Any]:
    if (mapped := _mappings.get(handle)) is None:
        with files.reopen(handle) as file:
            mapped = files.file_of(files.map_file(file))
        assert mapped is not None
        _mappings[handle] = mapped
    return np.ndarray(shape, dtype, mapped.bytes(), offset, strides)


class WorkerPool:
    def __init__(
        self,
        tiers: Tiers,
        make_endpoint: Callable[[int], Endpoint],
        sockets: list[list[socket.socket]],
        certificate: Certificate | None,
    ) -> None:
        """Forks a worker for each list of sockets, so no thread may be running yet."""
        context = multiprocessing.get_context("fork")
        self._pipes: list[Connection] = []
        self._processes = []

        def work(number: int, pipe: Connection) -> None:
            _close(*self._pipes, *(each for own in sockets[number + 1 :] for each in own))
            endpoint = make_endpoint(number)
            follower = threading.Thread(target=_follow, args=(pipe, tiers, endpoint), daemon=True)
            follower.start()
            listener.run(endpoint, sockets[number], certificate, follower.is_alive)
            raise SystemExit(0 if follower.is_alive() else 1)

        for number, own in enumerate(sockets):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(context.Process(target=work, args=(number, theirs)))
            self._processes[-1].start()
            _close(theirs, *own)

    def install(self, view: View) -> None:
        _Pickler(data := io.BytesIO()).dump(view)
        try:
            for pipe in self._pipes:
                pipe.send_bytes(data.getbuffer())
            for pipe in self._pipes:
                pipe.recv_bytes()
        except (OSError, EOFError) as error:
            # The others may still read the earlier view, so nothing may be written in place.
            self.close()
            raise DeltaDeckError("a worker has ended") from error

    def report(self, stats: Stats) -> None:
        for pipe in self._pipes:
            with suppress(OSError):  # `wait` finds out that the worker has ended.
                pipe.send(replace(stats, answered={}))

    def wait(self) -> None:
        """Wait for a signal to stop. Raise if a worker fails, as it may have left a set locked."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            ended = wait([process.sentinel for process in self._processes])
            process = next(process for process in self._processes if process.sentinel in ended)
            process.join()
            if process.exitcode:
                raise DeltaDeckError(f"a worker has ended with status {process.exitcode}")

    def close(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.join(listener.SHUTDOWN_SECONDS + 1)
            process.kill()


def _close(*ends: Connection | socket.socket) -> None:
    for end in ends:
        end.close()


def _follow(pipe: Connection, tiers: Tiers, endpoint: Endpoint) -> None:
    """Do as the leader says, until it ends."""
    with suppress(EOFError, ConnectionError):
        while True:
            message = pipe.recv()
            if isinstance(message, View):
                tiers.install(message)
                pipe.send_bytes(b"")
            else:
                endpoint.stats, tiers.absence = message, message.error or tiers.absence
