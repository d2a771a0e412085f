"""What is measured: each section's cases, and the systems that run on them."""

from collections.abc import Callable

import psutil
import torch

from benchmarks.checkpointing import frequency as deck
from benchmarks.checkpointing import restart as node_copy
from benchmarks.checkpointing import trial
from benchmarks.checkpointing.runner import Runner
from benchmarks.checkpointing.systems import DCP, DLROVER, LOOKUPS, OURS, SAFETENSORS, SYSTEMS
from benchmarks.checkpointing.trial import Figures
from benchmarks.checkpointing.workload import GIB, MIB, Case

Results = dict[str, Figures]
"""A section's figures, for each of its cases."""
Section = Callable[[Runner, str], Results]

EVERY = [LOOKUPS, OURS, DCP, DLROVER, SAFETENSORS]
COPYING = [DCP, DLROVER]
"""The peers with the shortest stalls: they copy the state within memory."""
ROW_BYTES = (64, 192, 512)


def frequency(run: Runner, device: str) -> Results:
    return {"": run(deck.run, Case(3 * GIB), names=EVERY)}


def folder(run: Runner, device: str) -> Results:
    case = Case(2 * GIB if device == "cpu" else 16 * GIB, device=device)
    return {"": run(trial.saves, case, names=EVERY, rounds=3, lost_rounds=2)}


def rows(run: Runner, device: str) -> Results:
    cases = {f"{n} bytes": Case(width=n // 4, adagrad=True, device=device) for n in ROW_BYTES}
    names = [LOOKUPS, OURS, *COPYING]
    return {label: run(trial.stalls, case, names=names, rounds=7) for label, case in cases.items()}


def dirty(run: Runner, device: str) -> Results:
    case = Case(dirty=1, device=device)
    return {"100%": run(trial.saves, case, names=EVERY[1:], rounds=5)}


def tables(run: Runner, device: str) -> Results:
    case = Case(64 * MIB, tables=1000, device=device)
    return {"1,000 in 64 MiB": run(trial.stalls, case, names=[OURS, *COPYING], rounds=11)}


def restores(run: Runner, device: str) -> Results:
    options = {"names": [OURS, SAFETENSORS, DCP], "deltas": 10, "rounds": 3}
    small = Case(64 * MIB, tables=1000, device=device)
    return {
        "26 tables, 1 GiB": run(trial.restores, Case(device=device), base=True, **options),
        "1,000 tables, 1 GiB": run(trial.restores, Case(tables=1000, device=device), **options),
        "1,000 tables, 64 MiB": run(trial.restores, small, **options),
    }


def minio(run: Runner, device: str) -> Results:
    case = Case(storage="s3", device=device)
    return {"": run(trial.bucket, case, names=[OURS, DCP, SAFETENSORS], deltas=16, rounds=2)}


def restart(run: Runner, device: str) -> Results:
    return {"": run(node_copy.run, Case(storage="s3", device=device), checkpoints=40)}


def shares(run: Runner, device: str) -> Results:
    cases = {f"{share:.1%}": Case(dirty=share, device=device) for share in (0.005, 0.1, 0.3, 0.9)}
    return {
        label: run(trial.saves, case, names=EVERY[1:], rounds=3) for label, case in cases.items()
    }


def sizes(run: Runner, device: str) -> Results:
    results = {}
    for label, size in {"10 MiB": 10 * MIB, "256 MiB": 256 * MIB, "10 GiB": 10 * GIB}.items():
        roomy = 4 * size < psutil.virtual_memory().available
        names = [name for name in EVERY[1:] if roomy or not SYSTEMS[name].copies]
        rounds = 1 if size > GIB else 5
        results[label] = run(trial.saves, Case(size, device=device), names=names, rounds=rounds)
    return results


def long_run(run: Runner, device: str) -> Results:
    return {"": run(trial.long_run, Case(64 * MIB, device=device), marks=[100, 1000])}


USUAL = {s.__name__: s for s in (frequency, folder, rows, dirty, tables, restores, minio, restart)}
"""These run by default, and their tables are in the docs."""
SECTIONS: dict[str, Section] = USUAL | {s.__name__: s for s in (shares, sizes, long_run)}
DEFAULT_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
