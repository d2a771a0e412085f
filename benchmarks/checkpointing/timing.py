"""The single measurements: of a checkpoint, of a restore, and of memory."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.checkpointing.systems import Durable, System


def memory() -> int:
    """Of this process and its children, shared pages counted once and file mappings not at all."""
    total, this = 0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            wanted = (line for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
            total += sum(int(line.split()[1]) << 10 for line in wanted)
    return total


@contextmanager
def peak_memory(peaks: list[int]) -> Iterator[None]:
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            peaks.append(memory())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
        peaks.append(memory())


def idle(system: System, save: Callable[[], Durable] | None = None) -> dict[str, float]:
    """The stall of a checkpoint on an idle machine, and the time until it is durable."""
    started = time.perf_counter()
    wait = (save or system.save)()
    system.workload.synchronize()
    stall = time.perf_counter() - started
    wait()
    durable = time.perf_counter() - started
    system.settle()
    return {"stall": stall, "durable": durable}


def step_seconds(step: Callable[[], None], span: float = 0.25) -> float:
    started, steps = time.perf_counter(), 0
    while time.perf_counter() - started < span:
        step()
        steps += 1
    return (time.perf_counter() - started) / steps


def lost(system: System, step: Callable[[], None]) -> float:
    """The seconds that training loses to one checkpoint, if it goes on until that is durable."""
    before = step_seconds(step)
    with ThreadPoolExecutor(1) as waiter:
        started = time.perf_counter()
        waiting, steps, until = waiter.submit(system.save()), 0, None
        while until is None or time.perf_counter() < until:
            step()
            steps += 1
            if until is None and waiting.done():  # A little longer, for what follows a commit.
                until = time.perf_counter() + 0.03
        elapsed = time.perf_counter() - started
        waiting.result()
    system.settle()
    return elapsed - steps * (before + step_seconds(step)) / 2


def restore(system: System, cold: bool = False) -> float:
    """The seconds to restore into a zeroed model, which must then equal the original."""
    workload = system.workload
    expected = workload.checksum()
    if cold:
        _evict(Path(system.uri))
    workload.wipe()
    started = time.perf_counter()
    system.restore()
    workload.synchronize()
    seconds = time.perf_counter() - started
    if workload.checksum() != expected:
        raise AssertionError(f"{type(system).__name__} did not restore exactly")
    return seconds


def _evict(folder: Path) -> None:
    """Drop a folder's files from the page cache."""
    os.sync()
    for path in folder.rglob("*"):
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
