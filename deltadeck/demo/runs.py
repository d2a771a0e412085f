"""The same training twice over: with full checkpoints, and with deltas in a child process."""

import contextlib
import multiprocessing
import signal
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch

from deltadeck.demo.model import BATCH_SIZE, Recommender, build, digest, rmse, train_step
from deltadeck.demo.ratings import Ratings
from deltadeck.errors import DeltaDeckError
from deltadeck.train.checkpointer import Checkpointer

_DRAIN_SECONDS = 30


@dataclass(frozen=True)
class Job:
    ratings: Ratings
    held_out: Ratings
    steps: int
    every: int

    def batch(self, step: int) -> Ratings:
        """The step alone decides the batch, so there is no loader state to checkpoint."""
        start = step * BATCH_SIZE % len(self.ratings)
        return self.ratings[start : start + BATCH_SIZE]


@dataclass
class Outcome:
    """What one process did. `stalls` (seconds) and `sizes` (bytes) have an entry a checkpoint."""

    start: int
    first_error: float
    last_error: float = 0.0
    digest: str = ""
    stalls: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)

    def conclude(self, job: Job, model: Recommender, optimizer: torch.optim.Optimizer) -> None:
        self.last_error, self.digest = rmse(model, job.held_out), digest(model, optimizer)


def run_with_full_checkpoints(job: Job, file: Path) -> Outcome:
    """Trains here and now, unbroken, and saves the whole state with `torch.save`."""
    model, optimizer = build(job.ratings)
    run = Outcome(0, rmse(model, job.held_out))
    for step in range(job.steps):
        train_step(model, optimizer, job.batch(step))
        if (step + 1) % job.every == 0:
            began = time.perf_counter()
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            run.stalls.append(time.perf_counter() - began)
            run.sizes.append(file.stat().st_size)
            file.unlink()
    run.conclude(job, model, optimizer)
    return run


def run_with_deltas(job: Job, store: Path, kill_at: int | None = None) -> Outcome:
    """Resumes in a child process, which gets SIGKILL once it has completed `kill_at` steps."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_child, args=(job, store, kill_at, theirs))
    child.start()
    theirs.close()
    with ours:
        try:
            outcome: Outcome | DeltaDeckError = ours.recv()
        except EOFError:
            child.join()
            raise DeltaDeckError(f"the trainer ended early, with status {child.exitcode}") from None
        finally:
            _kill(child)
    if isinstance(outcome, DeltaDeckError):
        raise outcome
    return outcome


def _kill(child: multiprocessing.process.BaseProcess) -> None:
    sidecars = []
    with contextlib.suppress(psutil.NoSuchProcess):
        sidecars = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    child.join()
    # A sidecar outlives its trainer to upload what was staged, and the store is about to go.
    deadline = time.monotonic() + _DRAIN_SECONDS
    for sidecar in sidecars:
        with contextlib.suppress(psutil.NoSuchProcess):
            # A container may have no init to reap the orphan, so a zombie counts as gone.
            while sidecar.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)


def _child(job: Job, store: Path, kill_at: int | None, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    try:
        parent.send(_train(job, store, kill_at, parent))
    except DeltaDeckError as error:
        parent.send(error)


def _train(job: Job, store: Path, kill_at: int | None, parent: Connection) -> Outcome:
    model, optimizer = build(job.ratings)
    state = {"model": model, "optimizer": optimizer}
    with Checkpointer(state, str(store), every=job.every) as ckpt:
        run = Outcome(ckpt.restore(), rmse(model, job.held_out))
        for step in range(run.start, job.steps):
            if step == kill_at:
                parent.send(run)
                parent.recv()  # Never answered: SIGKILL comes first, with nothing flushed for it.
            train_step(model, optimizer, job.batch(step))
            ckpt.step()
            if ckpt.stats.checkpoints > len(run.sizes):
                run.stalls.append(ckpt.stats.last_stall_seconds)
                run.sizes.append(ckpt.stats.last_written_bytes)
    run.conclude(job, model, optimizer)
    return run
