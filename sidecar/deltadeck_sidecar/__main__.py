"""`python -m deltadeck_sidecar`: one program, in a pod and as a trainer's child."""

import argparse
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from deltadeck import settings
from deltadeck.errors import DeltaDeckError
from deltadeck.mirror.node.copy import Place
from deltadeck.staging import hosts
from deltadeck.store.backends.uri import open_store
from deltadeck.units import parse_size
from deltadeck_sidecar.admission import Admission
from deltadeck_sidecar.control import Control
from deltadeck_sidecar.lanes import Lanes
from deltadeck_sidecar.merges import Merges
from deltadeck_sidecar.pod import PodFiles
from deltadeck_sidecar.watcher import Watcher

log = logging.getLogger("deltadeck.sidecar")

_TICK_SECONDS = 0.25
_DRAIN_SECONDS = 900.0
"""How long a sidecar whose trainer is gone keeps trying a store that takes nothing."""
_FINISHING_SECONDS = 20.0
"""How long the node's copy and a last merge may take, once all is durable."""
_THROTTLED_SECONDS = 10.0
"""How long a throttled request is repeated before the trainer is told. Uploads then try again."""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="deltadeck_sidecar", description=__doc__)
    add = parser.add_argument
    add("--arena", required=True, help="the arena's size, as bytes or a quantity")
    place = parser.add_mutually_exclusive_group(required=True)
    place.add_argument("--staging", type=Path, help="the folder shared with the trainers")
    place.add_argument("--handles", type=int, nargs=2, help="an inherited arena and listener")
    add("--parent", type=int, help="run the merges too, and end when this process does")
    add("--port", type=int, help="serve /healthz, /status and /metrics on this port")
    add("--host", default="", help="the address to serve on; all of them by default")
    add("--directives", type=Path, help="a JSON file of what the resource asks for")
    return parser.parse_args()


class _Sidecar:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        store = open_store(os.environ.get(settings.URI, ""), _THROTTLED_SECONDS)
        self._pod = PodFiles(args.staging, args.directives) if args.staging else None
        if self._pod:
            arena, listener = self._pod.open_staging()
        else:
            arena, listener = args.handles[0], socket.socket(fileno=args.handles[1])
        period = 30 if args.parent else 2
        self._watcher = Watcher(store, self._leads, period, lambda: self._lanes.directives.bound)
        size, folder = parse_size(args.arena, "--arena"), os.environ.get(settings.CACHE)
        cache = Place.of(folder, shared=bool(self._pod)) if folder else None
        self._lanes = Lanes(store, arena, size, self._watcher.ring_bell, cache)
        self._admission = Admission(store, bool(self._pod), os.environ.get(settings.PEER))
        self._merges = Merges(self._watcher, self._orphaned) if args.parent else None
        self._tend()
        self._watcher.start()
        control = Control(self._lanes, self._admission, None if self._pod else self._restart)
        threading.Thread(target=control.serve, args=(listener,), daemon=True).start()
        if args.port:
            from deltadeck_sidecar import endpoint  # A child sidecar starts sooner without it.

            endpoint.start(args.port, self._lanes, self._watcher, self._admission, args.host)

    def run(self, signals: queue.SimpleQueue[int]) -> bool:
        """Serve until told to end. True if all that was handed over is then durable."""
        while not self._orphaned():
            with suppress(queue.Empty):
                signals.get(timeout=_TICK_SECONDS)
                break
            self._tend()
            if self._merges:
                self._merges.tend()
        # A signal to the whole job reaches the trainers too, which have a last save to hand over.
        while self._lanes.attached():
            self._tend()
            time.sleep(0.01)
        drained = self._drain()
        self._tend()
        if drained and self._leads():
            self._watcher.look()
        deadline = time.monotonic() + (_FINISHING_SECONDS if drained else 0)
        self._lanes.finish_copies(deadline - time.monotonic())
        if self._merges and self._leads():
            self._merges.finish(deadline - time.monotonic())
        return drained

    def _leads(self) -> bool:
        return any(tenant.request.rank == 0 for tenant in self._lanes.tenants.copy().values())

    def _orphaned(self) -> bool:
        return bool(self._args.parent) and os.getppid() != self._args.parent

    def _tend(self) -> None:
        lanes, admission = self._lanes, self._admission
        if self._pod:
            lanes.direct(self._pod.directives(lanes.directives))
            lanes.statuses()  # Notes when each trainer's step last moved.
            problems = {"refusal": admission.refusal, "probe_error": admission.probe_error}
            self._pod.report(replace(lanes.stop_report(), **problems))

    def _drain(self) -> bool:
        pending, since = self._lanes.pending(), time.monotonic()
        while pending and time.monotonic() - since < _DRAIN_SECONDS:
            time.sleep(0.01)
            if (now := self._lanes.pending()) != pending:
                pending, since = now, time.monotonic()
                self._tend()
        return not pending

    def _restart(self, store_settings: dict[str, str]) -> None:
        """Become a sidecar with another trainer's settings, which replays the arena and ends."""
        own = hosts.store_settings()
        environment = {name: value for name, value in os.environ.items() if name not in own}
        environment |= store_settings | {settings.URI: own[settings.URI]}
        log.warning("trying the last checkpoint again, with the next trainer's settings")
        nobody = "--parent=-1"
        os.execve(sys.executable, [*sys.orig_argv, nobody], environment)


def _die(failure: threading.ExceptHookArgs) -> None:
    """A sidecar with a dead thread would look well and store nothing. A new one replays."""
    log.critical("failed", exc_info=failure.exc_value)
    os._exit(1)


def main() -> None:
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # Safe to fill from a handler.
    signal.signal(signal.SIGTERM, lambda number, _: signals.put(number))
    args = _arguments()
    logging.basicConfig(format="%(name)s: %(message)s")
    log.setLevel(logging.WARNING if args.parent else logging.INFO)
    threading.excepthook = _die
    with suppress(OSError):  # Woken by a trainer, we must not take its core in mid-checkpoint.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        drained = _Sidecar(args).run(signals)
    except DeltaDeckError as error:
        sys.exit(f"{log.name}: {error}")
    if not drained:
        log.error("giving up: the store has not taken the last checkpoint")
    os._exit(0 if drained else 1)  # Without joining uploads that are still being retried.


if __name__ == "__main__":
    main()
