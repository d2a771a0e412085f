"""DECK's measure: the shortest interval at which checkpoints cost 1% of training's throughput.

The job is one rank of the TorchRec DLRM example, with larger tables. A rank of it trains on one
core, so everything that a checkpointer starts is held to that core too.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.checkpointing import timing
from benchmarks.checkpointing.systems import SYSTEMS, DeltaDeck, System
from benchmarks.checkpointing.trial import Figures
from benchmarks.checkpointing.workload import MLPERF_ROWS, Case, Workload, table_rows
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format.records import Chunk

LOSS = 0.01
_CYCLE_INTERVAL, _LONGEST = 60.0, 600.0
"""The interval at which merges are measured, and the longest that is tried."""
_ZIPF = 1.2
"""The law of the example's generated clicks."""


class _Hooks:
    """Times the calls that mark rows, which `track="lookups"` adds to every step."""

    def __init__(self) -> None:
        self._spent = 0.0

    def install(self) -> None:
        from deltadeck.train.integrations.torchrec.marks import _KernelMarks

        mark = _KernelMarks.mark

        def timed(*args: Any, **kwargs: Any) -> None:
            started = time.perf_counter()
            mark(*args, **kwargs)
            self._spent += time.perf_counter() - started

        _KernelMarks.mark = timed

    def seconds(self, step: Callable[[], None], steps: int = 200) -> float:
        self._spent = 0.0
        for _ in range(steps):
            step()
        return self._spent / steps


_hooks = _Hooks()


class Dlrm(Workload):
    def __init__(self, case: Case) -> None:
        sys.path.append(str(Path(__file__).parents[2] / "examples/dlrm"))
        import clicks
        import model

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        # A row is 16 floats, and one more of rowwise Adagrad's state.
        clicks.ROWS[:] = np.minimum(MLPERF_ROWS, max(table_rows(Case(case.size, width=17))))
        self.case, self._clicks, self._data = case, clicks, clicks.GeneratedClicks(0, 1)
        self.model, self._optimizer = model.build()
        self.state = {"model": self.model, "optimizer": self._optimizer, "data": self._data}
        self._random = np.random.default_rng(0)
        timing.step_seconds(self.compute, 0.5)
        self.step_seconds = timing.step_seconds(self.compute, 1)

    def compute(self) -> None:
        self._optimizer.zero_grad()
        loss, _ = self.model(next(self._data))
        loss.backward()
        self._optimizer.step()

    def skip(self, seconds: float) -> None:
        """Update, in one batch, the rows that so long a stretch of training would look up."""
        clicks = self._clicks
        draws = self._random.zipf(_ZIPF, int(seconds / self.step_seconds * clicks.BATCH_SIZE))
        ids = [np.unique(draws % rows) for rows in np.unique(clicks.ROWS)]
        bags = [torch.from_numpy(ids[n]) for n in np.unique(clicks.ROWS, return_inverse=True)[1]]
        features = clicks.KeyedJaggedTensor(
            clicks.FEATURES, torch.cat(bags), lengths=torch.tensor([len(bag) for bag in bags])
        )
        self.model.module.model.sparse_arch(features).mean().backward()
        self.compute()

    def tensors(self) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}

        def collect(value: Any, name: str) -> None:
            if isinstance(value, dict):
                for key, item in value.items():
                    collect(item, f"{name}.{key}")
            elif hasattr(value, "local_shards"):
                found[name] = value.local_shards()[0].tensor
            elif torch.is_tensor(value):
                found[name] = value.detach()

        for name, member in self.state.items():
            collect(member.state_dict(), name)
        return found


def run(names: list[str], case: Case, uri: str) -> Figures:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    job, figures = Dlrm(case), {}
    _hooks.install()
    for number, name in enumerate(names):
        with closing(SYSTEMS[name](job, f"{uri}/{number}")) as system:
            figures[name] = (
                _ours(job, system) if isinstance(system, DeltaDeck) else _peer(job, system)
            )
        del system
        figures[name]["step"] = job.step_seconds
    return figures


def _peer(job: Dlrm, system: System) -> dict[str, float]:
    """What a peer costs does not depend on the interval. It gets the better of two tries."""
    timing.idle(system, system.stage)
    lost = min(timing.lost(system, job.compute) for _ in range(2))
    intervals = dict.fromkeys(("interval", "apart"), lost / LOSS)
    return intervals | {"lost": lost, "merging": 0, "marking": 0, "written": system.written()}


def _ours(job: Dlrm, system: DeltaDeck) -> dict[str, float]:
    """A longer interval changes more rows, so this looks for the one that pays for itself."""

    def lost_at(interval: float, rounds: int = 3) -> float:
        def once() -> float:
            job.skip(interval)
            return timing.lost(system, job.compute)

        return max(median(once() for _ in range(rounds)), system.ckpt.stats.last_stall_seconds)

    def shortest(budget: float, merging_at: Callable[[float], float]) -> float:
        interval = _CYCLE_INTERVAL
        for rounds in (3, 3, 5):
            lost, merging = lost_at(interval, rounds), merging_at(interval)
            left, interval = budget - merging / interval, (lost + merging) / budget
            if interval > _CYCLE_INTERVAL:
                interval = lost / left if left > 0 else math.inf
            if interval > _LONGEST:
                return math.inf
        return interval

    for _ in range(system.warm_ups):
        job.skip(1)
        timing.idle(system)
    budget = LOSS - (marking := _hooks.seconds(job.compute) / job.step_seconds)
    merging = _merging(job, system, _CYCLE_INTERVAL)
    figures = {"lost": lost_at(_CYCLE_INTERVAL, 5), "written": system.written()}
    # Merging is taken to cost no less at a shorter interval, and in proportion at a longer one.
    figures["interval"] = shortest(budget, lambda s: merging * max(s / _CYCLE_INTERVAL, 1))
    figures["apart"] = shortest(budget, lambda _: 0)
    timing.idle(system)
    timing.restore(system)
    return figures | {"merging": merging, "marking": marking * _CYCLE_INTERVAL}


def _merging(job: Dlrm, system: DeltaDeck, interval: float) -> float:
    """The CPU time of merges for each checkpoint, until they have rewritten most of the base."""

    def merge_seconds() -> float:
        times = system.sidecar.cpu_times()
        return times.children_user + times.children_system

    def base() -> dict[Chunk, int]:
        catalog = Catalog(open_store(system.uri))
        shards = catalog.manifest(catalog.find().point).stored_shards()
        return {c: c.size(s.box.width) for s in shards for c in s.chunks if not c.sparse}

    first, started, checkpoints = base(), merge_seconds(), 0
    while sum(first.get(chunk, 0) for chunk in base()) > sum(first.values()) / 8:
        before = merge_seconds()
        while merge_seconds() == before:
            job.skip(interval)
            timing.idle(system)
            checkpoints += 1
    print(f"{checkpoints} checkpoints, {interval:.0f} s apart, until the base was rewritten")
    return (merge_seconds() - started) / checkpoints
