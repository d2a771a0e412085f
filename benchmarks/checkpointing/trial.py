"""Systems side by side on one model: each round, all of them take their turn.

The speed of a shared machine's memory changes within seconds, so only such figures compare.
"""

import os
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from statistics import median

import deltadeck
from benchmarks.checkpointing import timing
from benchmarks.checkpointing.systems import OURS, SYSTEMS, DeltaDeck, System
from benchmarks.checkpointing.workload import Case, Workload
from tests.programs import cli

Figures = dict[str, dict[str, float]]
"""For each system, its figures by name."""
_EXTRA_TURNS = 3
"""DeltaDeck's checkpoints are short, so where a round is long it takes this many turns in each."""


class Trial:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._random = random.Random(0)
        self.systems: dict[str, System] = {}
        self._samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def note(self, name: str, **figures: float) -> None:
        for figure, value in figures.items():
            self._samples[name][figure].append(value)

    def medians(self) -> Figures:
        return {
            name: {figure: median(values) for figure, values in samples.items()}
            for name, samples in self._samples.items()
        }

    def ours(self) -> dict[str, System]:
        return {name: s for name, s in self.systems.items() if isinstance(s, DeltaDeck)}

    def time_saves(self, systems: dict[str, System], stall_only: bool = False) -> None:
        changed = self.workload.change()
        for name, system in self._in_turn(systems):
            os.sync()
            if stall_only:
                self.note(name, stall=timing.idle(system, system.stage)["stall"])
            else:
                self.note(name, **timing.idle(system))
            self.note(name, written=system.written(), changed=changed)

    def time_losses(self, systems: dict[str, System]) -> None:
        self.workload.change()
        for name, system in self._in_turn(systems):
            os.sync()
            self.note(name, lost=timing.lost(system, self.workload.compute))

    def time_restores(self, figure: str, rounds: int, cold_rounds: int = 0) -> None:
        """The first round is not counted: it fills the page cache."""
        for number in range(1 + rounds + cold_rounds):
            for name, system in self.systems.items():
                seconds = timing.restore(system, cold=number > rounds)
                if number:
                    self.note(name, **{f"{figure}, cold" if number > rounds else figure: seconds})

    def _in_turn(self, systems: dict[str, System]) -> Iterator[tuple[str, System]]:
        """Each round has another order: the disk is slow for a while after files are deleted."""
        return iter(self._random.sample(list(systems.items()), len(systems)))


@contextmanager
def _trial(
    names: Sequence[str], case: Case, uri: str, stall_only: bool = False, warm: bool = True
) -> Iterator[Trial]:
    """Start each system, have it save the model, and note the memory that this took."""
    trial = Trial(Workload(case))
    trial.workload.change()
    with ExitStack() as stack:
        for number, name in enumerate(names):
            before, peaks = timing.memory(), []
            with timing.peak_memory(peaks):
                system = SYSTEMS[name](trial.workload, f"{uri}/{number}")
                trial.systems[name] = stack.enter_context(closing(system))
                timing.idle(system, system.stage if stall_only else None)
            trial.note(name, memory=max(peaks) - before)
        for _ in range(warm * (max(system.warm_ups for system in trial.systems.values()) - 1)):
            trial.workload.change()
            for system in trial.ours().values():
                timing.idle(system)
        yield trial


def saves(names: Sequence[str], case: Case, uri: str, rounds: int, lost_rounds: int = 0) -> Figures:
    """Stall, time until durable and training lost. Each last checkpoint is then restored."""
    with _trial(names, case, uri) as trial:
        for measure, count in (trial.time_saves, rounds), (trial.time_losses, lost_rounds):
            for _ in range(count):
                for _ in range(_EXTRA_TURNS - 1 if case.dirty < 0.5 else 0):
                    measure(trial.ours())
                measure(trial.systems)
        trial.time_restores("restore", 0)
        return trial.medians()


def stalls(names: Sequence[str], case: Case, uri: str, rounds: int) -> Figures:
    with _trial(names, case, uri, stall_only=True) as trial:
        for _ in range(rounds):
            trial.time_saves(trial.systems, stall_only=True)
        for system in trial.ours().values():
            timing.restore(system)
        return trial.medians()


def restores(
    names: Sequence[str], case: Case, uri: str, deltas: int, rounds: int, base: bool = False
) -> Figures:
    """Restores of a base with some deltas on it and, with `base`, of that base alone first."""
    with _trial(names, case, uri, warm=False) as trial:
        if base:
            trial.time_restores("base", rounds, 5)
        for _ in range(deltas - 1):
            trial.time_saves(trial.ours())
        trial.time_saves(trial.systems)
        trial.time_restores("deltas", rounds, 5)
        return trial.medians()


def bucket(names: Sequence[str], case: Case, uri: str, deltas: int, rounds: int) -> Figures:
    """Saves, and then restores after a merge of that many deltas."""
    with _trial(names, case, uri) as trial:
        for _ in range(deltas - 5):
            trial.time_saves(trial.ours())
        for _ in range(2):
            trial.time_losses(trial.ours())
        trial.time_losses(trial.systems)
        trial.time_saves(trial.systems)
        cli("merge", trial.systems[OURS].uri, "--grace", "0s")
        trial.time_restores("restore", rounds)
        return trial.medians()


def long_run(case: Case, uri: str, marks: Sequence[int]) -> Figures:
    """What a restore, a listing and the store take after each of `marks` checkpoints."""
    figures = {}
    with _trial([OURS], case, uri) as trial:
        system = trial.systems[OURS]
        for number in range(1, marks[-1] + 1):
            trial.workload.change()
            timing.idle(system)
            if number in marks:
                cli("merge", system.uri, "--grace", "0s")
                started = time.perf_counter()
                cli("ls", system.uri)
                figures[str(number)] = {
                    "ls": time.perf_counter() - started,
                    "restore": median(timing.restore(system) for _ in range(3)),
                    "stored": sum(
                        os.stat(f"{folder}/{file}").st_size  # noqa: PTH116
                        for folder, _, files in os.walk(system.uri)
                        for file in files
                    ),
                    "memory": timing.memory(),
                }
    with deltadeck.Checkpointer(trial.workload.state, f"{uri}/idle", every="1h") as ckpt:
        ckpt.step()
        return figures | {"idle": {"step": timing.step_seconds(ckpt.step)}}
