"""Keeps a `DataLoader`'s workers alive through a SIGTERM, so that the trainer can finish its step.

torchrun and most shells signal a whole process group, and a scheduler may signal every process.
Torch ends a worker at once, and then raises in the trainer at any point of its step. So workers are
started through a wrapper that sits the signal out. They end with their loader or their parent.

A loader may start its workers before any Checkpointer is made, so `import deltadeck` installs this.
It imports no torch, and changes no process but a loader's worker.
"""

import functools
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

_WORKER_LOOPS = {
    ("torch.utils.data._utils.worker", "_worker_loop"),
    ("torchdata.stateful_dataloader.worker", "_worker_loop"),
}
_TERMINATE = signal.SIGRTMAX - 3
"""What a worker's parent sends in place of SIGTERM."""
_TERMINATE_SECONDS = 5.0
_HELD = {signal.SIGTERM, _TERMINATE}


def protect_workers() -> None:
    start = BaseProcess.start

    @functools.wraps(start)
    def start_protected(process: Any) -> None:
        target: Any = getattr(process, "_target", None)
        name = getattr(target, "__module__", None), getattr(target, "__name__", None)
        if name not in _WORKER_LOOPS:
            start(process)
            return
        process._target = functools.partial(_run_worker, target)
        with _signals_held(process._start_method or multiprocessing.get_start_method()):
            start(process)
        popen = process._popen
        popen.terminate = functools.partial(_terminate, weakref.ref(popen))

    BaseProcess.start = start_protected  # type: ignore[method-assign, assignment]


def _terminate(reference: Callable[[], Any]) -> None:
    popen = reference()
    popen._send_signal(_TERMINATE)
    if popen.wait(_TERMINATE_SECONDS) is None:  # It is stuck in code that holds the GIL.
        popen.kill()


@contextmanager
def _signals_held(method: str | None) -> Iterator[None]:
    """A process started meanwhile has the signals blocked from its first instruction."""
    from multiprocessing import forkserver, resource_tracker

    if method != "fork":
        resource_tracker.ensure_running()  # Starting it would unblock SIGTERM.
    shared = forkserver.connect_to_new_process
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
    try:
        if method == "forkserver":
            forkserver.connect_to_new_process = _own_fork_server(os.getpid()).connect_to_new_process
        yield
    finally:
        forkserver.connect_to_new_process = shared
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@functools.cache
def _own_fork_server(pid: int) -> Any:
    """Workers die with their fork server, and the shared one's other children must heed SIGTERM."""
    from multiprocessing import forkserver

    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


def _run_worker(loop: Callable[..., None], *arguments: Any) -> None:
    from torch.utils.data._utils import signal_handling

    torch_handlers: Any = signal_handling
    set_handlers = torch_handlers._set_worker_signal_handlers

    def set_handlers_but_for_sigterm() -> None:
        set_handlers()
        # Neither ignored nor left blocked: a program that the dataset runs would inherit that.
        signal.signal(signal.SIGTERM, lambda *_: None)
        signal.siginterrupt(signal.SIGTERM, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})

    torch_handlers._set_worker_signal_handlers = set_handlers_but_for_sigterm
    threading.Thread(target=_end_with_parent, name="deltadeck-worker", daemon=True).start()
    loop(*arguments)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive() and not signal.sigtimedwait({_TERMINATE}, 1):
        pass
    os._exit(0)  # Torch takes any other status for a crash.
