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

import msgspec

from deltadeck import settings
from deltadeck.errors import DeltaDeckError, StagingError
from deltadeck.reports import Directives
from deltadeck.staging import protocol
from deltadeck.store.backends.uri import open_store
from deltadeck.units import parse_size
from deltadeck_sidecar import control
from deltadeck_sidecar.lanes import Lanes
from deltadeck_sidecar.merges import Merges
from deltadeck_sidecar.watcher import Watcher

log = logging.getLogger("deltadeck.sidecar")

_TICK_SECONDS = 0.25
_DRAIN_SECONDS = 900.0
"""How long a sidecar whose trainer is gone keeps trying a store that takes nothing."""
_LAST_MERGE_SECONDS = 20.0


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


def _open_staging(folder: Path) -> tuple[int, socket.socket]:
    """The arena is reached only through the socket, which any user of the pod may open."""
    address, listener = folder / protocol.SOCKET_FILE, protocol.new_socket()
    try:
        arena = os.open(folder / protocol.ARENA_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        address.unlink(missing_ok=True)
        listener.bind(str(address))
        address.chmod(0o666)
    except OSError as error:
        raise StagingError(f"cannot use {folder} for staging: {error}") from error
    listener.listen()
    return arena, listener


def _read_directives(path: Path | None, current: Directives) -> Directives:
    try:
        text = path.read_bytes().strip() if path and path.exists() else b""
        return msgspec.json.decode(text or b"{}", type=Directives)
    except (OSError, msgspec.DecodeError):
        return current


def _drain(lanes: Lanes) -> bool:
    pending, since = lanes.pending(), time.monotonic()
    while pending and time.monotonic() - since < _DRAIN_SECONDS:
        time.sleep(0.01)
        if (now := lanes.pending()) != pending:
            pending, since = now, time.monotonic()
    return not pending


def _run(args: argparse.Namespace) -> bool:
    signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # Safe to fill from a handler.
    signal.signal(signal.SIGTERM, lambda number, _: signals.put(number))
    store = open_store(os.environ.get(settings.URI, ""))
    if args.staging:
        arena, listener = _open_staging(args.staging)
    else:
        arena, listener = args.handles[0], socket.socket(fileno=args.handles[1])

    def leads() -> bool:
        return any(tenant.request.rank == 0 for tenant in lanes.tenants.copy().values())

    def orphaned() -> bool:
        return bool(args.parent) and os.getppid() != args.parent

    watcher = Watcher(store, leads, period=30 if args.parent else 2)
    lanes = Lanes(store, arena, parse_size(args.arena, "--arena"), watcher.ring_bell)
    lanes.direct(_read_directives(args.directives, lanes.directives))
    watcher.start()
    merges = Merges(watcher, orphaned) if args.parent else None
    threading.Thread(
        target=control.serve, args=(listener, lanes, not args.staging), daemon=True
    ).start()
    if args.port:
        from deltadeck_sidecar import endpoint  # A child sidecar starts sooner without it.

        endpoint.start(args.port, lanes, watcher, args.host)

    while not orphaned():
        with suppress(queue.Empty):
            signals.get(timeout=_TICK_SECONDS)
            break
        lanes.direct(_read_directives(args.directives, lanes.directives))
        lanes.statuses()  # Notes when each trainer's step last moved.
        if merges:
            merges.tend()
    # A signal to the whole job reaches the trainers too, and they have a last save to hand over.
    while lanes.attached():
        time.sleep(0.01)
    drained = _drain(lanes)
    if merges and leads():
        merges.finish(_LAST_MERGE_SECONDS if drained else 0)
    return drained


def _die(failure: threading.ExceptHookArgs) -> None:
    """A sidecar with a dead thread would look well and store nothing. A new one replays."""
    log.critical("failed", exc_info=failure.exc_value)
    os._exit(1)


def main() -> None:
    args = _arguments()
    logging.basicConfig(format="%(name)s: %(message)s")
    log.setLevel(logging.WARNING if args.parent else logging.INFO)
    threading.excepthook = _die
    with suppress(OSError):  # Woken by a trainer, we must not take its core in mid-checkpoint.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        drained = _run(args)
    except DeltaDeckError as error:
        sys.exit(f"{log.name}: {error}")
    if not drained:
        log.error("giving up: the store has not taken the last checkpoint")
    os._exit(0 if drained else 1)  # Without joining uploads that are still being retried.


if __name__ == "__main__":
    main()
