"""Running the product's programs as real processes."""

import json
import subprocess
import sys
import time
import urllib.request

import psutil

from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import with_catalog
from tests.minio import free_port


def cli(*arguments, check=True):
    command = [sys.executable, "-m", "deltadeck", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done


def listed(uri):
    return json.loads(cli("ls", uri, "--json").stdout)


def sidecars(parent=None):
    """The sidecars that a process, by default this one, has started."""
    alive = (c for c in psutil.Process(parent).children() if c.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if "deltadeck_sidecar" in child.cmdline()]


def eventually(probe, seconds=60):
    """The first true result of `probe`."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, f"nothing came of {probe} in {seconds} s"
        time.sleep(0.02)
    return result


def steps(uri):
    """The listed steps, without the cost of a process."""
    return with_catalog(open_store(uri), lambda catalog: [c.step for c in catalog.lineage()])


class PodSidecar:
    """A sidecar started as the operator has it started."""

    def __init__(self, staging, arena="64Mi"):
        self.port, self.directives = free_port(), staging / "directives"
        self._command = [
            *(sys.executable, "-m", "deltadeck_sidecar", "--staging", staging, "--arena", arena),
            *("--port", str(self.port), "--host", "127.0.0.1", "--directives", self.directives),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}{path}") as reply:
            return reply.read().decode()

    def status(self):
        return json.loads(self.get("/status"))
