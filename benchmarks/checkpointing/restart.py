"""A restart from the node's copy, and what keeping that copy costs training."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import mean, median

import psutil

from benchmarks.checkpointing import timing
from benchmarks.checkpointing.systems import CACHED, DLROVER, OURS, DeltaDeck, DlRover, Durable
from benchmarks.checkpointing.trial import Figures
from benchmarks.checkpointing.workload import Case, Workload


class _Settling(DeltaDeck):
    """Its checkpoint lasts until the sidecar is idle, and the kernel has written all to disk."""

    def save(self) -> Durable:
        durable = super().save()

        def wait() -> None:
            durable()
            quiet = 0
            while quiet < 3:
                time.sleep(0.01)
                quiet = 0 if self._busy() else quiet + 1
            os.sync()

        return wait

    def _busy(self) -> bool:
        states = []
        for path in Path(f"/proc/{self.sidecar.pid}/task").glob("*/stat"):
            with suppress(OSError):
                states.append(path.read_text().rpartition(")")[2].split()[0])
        return any(state != "S" for state in states)


def _loopback(action: Callable[[], float]) -> tuple[float, int]:
    """What an action returns, and the bytes that crossed between this process and MinIO."""
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_recv
    return action(), psutil.net_io_counters(pernic=True)["lo"].bytes_recv - before


def run(case: Case, uri: str, checkpoints: int) -> Figures:
    """Restarts come at every third checkpoint, so they meet the copy at all depths."""
    workload = Workload(case)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        ours = {
            OURS: stack.enter_context(closing(_Settling(workload, f"{uri}/0"))),
            CACHED: stack.enter_context(closing(_Settling(workload, f"{uri}/1", f"{folder}/copy"))),
        }
        peer = stack.enter_context(closing(DlRover(workload, f"{folder}/peer")))
        lost = {name: [] for name in ours}
        restores = {name: [] for name in (*ours, DLROVER)}
        for number in range(-2, checkpoints):
            workload.change()
            for name, system in list(ours.items())[:: 1 if number % 2 else -1]:
                if number < 0:
                    timing.idle(system)
                else:
                    lost[name].append(timing.lost(system, workload.compute))
            if number >= 0 and number % 3 == 0:
                timing.idle(peer, peer.stage)
                for name, system in (ours | {DLROVER: peer}).items():
                    restores[name].append(_loopback(lambda s=system: timing.restore(s)))
    return {
        name: {
            "restore": median(seconds for seconds, _ in own),
            "slowest": max(seconds for seconds, _ in own),
            "read": max(size for _, size in own),
            "lost": mean(lost.get(name, [0])),
            "usual": median(lost.get(name, [0])),
        }
        for name, own in restores.items()
    }
