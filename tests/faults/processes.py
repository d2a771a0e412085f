"""Real processes that are cheap to start: each is forked from a server that did the imports."""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import traceback
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from deltadeck import settings
from deltadeck_sidecar.__main__ import main as sidecar_main
from tests.minio import free_port
from tests.programs import eventually

PATIENCE = 200
"""Seconds. Only a hang takes this long."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.faults.preload"])


def _enter(environment, pipe, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        pipe.send(("returned", function(pipe, *arguments)))
    except Exception:
        pipe.send(("raised", traceback.format_exc()))


class Process:
    """Runs `function(pipe, *arguments)` in this process's environment, plus `environment`."""

    def __init__(self, function, *arguments, environment=None):
        self.pipe, theirs = _context.Pipe()
        environment = {**os.environ, **(environment or {})}
        self._process = _context.Process(
            target=_enter, args=(environment, theirs, function, arguments), daemon=True
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def receive(self):
        """The next message's kind and content, or None once the process is dead."""
        assert self.pipe.poll(PATIENCE), "the process hangs"
        try:
            kind, content = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            return None
        assert kind != "raised", content
        return kind, content

    def result(self):
        try:
            message = self.receive()
        finally:
            self.kill()
        assert message, f"the process died with {self._process.exitcode}"
        return message[1]

    def exit_code(self):
        self._process.join(PATIENCE)
        return self._process.exitcode

    def terminate(self):
        """SIGTERM. Returns the exit code."""
        self._process.terminate()
        return self.exit_code()

    def close(self):
        self.kill()

    def kill(self):
        """SIGKILL. Returns the descendants that the process had at that moment."""
        family = []
        if self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.pid)
                process.suspend()
                family = process.children(recursive=True)
            self._process.kill()
        self._process.join()
        return family


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os._exit(1)


def _sidecar(_, log, arguments):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.argv[1:] = arguments
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    sidecar_main()


class Pod:
    """An injected sidecar. Whoever kills it plays the kubelet, and starts it again."""

    def __init__(self, uri, environment=None, arena="16Mi"):
        self.folder = Path(tempfile.mkdtemp())  # A socket's path must be short.
        self.log = self.folder / "log"
        self.environment = {
            **(environment or {}),
            settings.URI: uri,
            settings.STAGING: str(self.folder),
        }
        self._arena = arena
        self.start()

    def start(self):
        self._port = free_port()
        arguments = ["--staging", str(self.folder), "--arena", self._arena]
        arguments += ["--host", "127.0.0.1", "--port", str(self._port)]
        arguments += ["--directives", str(self.folder / "directives")]
        self.sidecar = Process(_sidecar, self.log, arguments, environment=self.environment)

    def direct(self, **directives):
        (self.folder / "directives").write_text(json.dumps(directives))

    def page(self, path):
        def fetch():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with suppress(OSError), opener.open(f"http://127.0.0.1:{self._port}{path}") as reply:
                return reply.read().decode()

        return eventually(fetch)

    def status(self):
        return json.loads(self.page("/status"))

    def close(self):
        self.sidecar.kill()
        shutil.rmtree(self.folder)
