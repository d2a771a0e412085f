"""A long run as in a pod: checkpoints, and a merge whenever the sidecar would ask for one."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.checkpointing import trial
from benchmarks.checkpointing.systems import DeltaDeck
from benchmarks.checkpointing.workload import Case, Workload
from deltadeck.merge.due import merge_due
from deltadeck.merge.run import Options, merge
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import layers
from tests.programs import PodSidecar


class Counted:
    """A store that counts the calls made to it, of which each is one request."""

    def __init__(self, store: object) -> None:
        self._store, self.calls = store, Counter()

    def __getattr__(self, name: str) -> object:
        value = getattr(self._store, name)
        self.calls[name] += callable(value)
        return value


def run(case: Case, uri: str, marks: list[int]) -> dict[str, dict[str, float]]:
    """Figures after each of `marks` checkpoints, and for the longest chain on the way."""
    workload, store, results = Workload(case), open_store(uri), {}
    merging = merged_bytes = longest = 0.0
    merger = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as staging, merger:
        merger_pid = merger.submit(_pid).result()
        os.environ |= {"DELTADECK_URI": uri, "DELTADECK_STAGING": staging}
        sidecar = PodSidecar(Path(staging), arena=str(max(case.size // 8, 64 << 20)))
        try:
            system, catalog = DeltaDeck(workload.model, uri, case), None
            for number in range(1, marks[-1] + 1):
                workload.change()
                system.save()()
                catalog = Catalog(store, catalog)
                due, chain = _state(catalog)
                if due and chain > longest + 0.02:
                    longest, results["longest"] = chain, _restores(system, workload, 1)
                if due:
                    started = time.perf_counter()
                    merged_bytes += merger.submit(_merge, uri).result()
                    merging += time.perf_counter() - started
                if number in marks:
                    merger.submit(_merge, uri).result()
                    results[str(number)] = _restores(system, workload, 3) | {
                        "merge": merging / number,
                        "merged": merged_bytes / number,
                        **_footprint(system, merger_pid),
                    }
            system.close()
        finally:
            sidecar.kill()
    return results


def _pid() -> int:
    """Being of this module, it also has the process import all that a merge needs."""
    return os.getpid()


def _merge(uri: str) -> int:
    return merge(open_store(uri), Options(grace=0)).written_bytes


def _state(catalog: Catalog) -> tuple[bool, float]:
    """Whether a merge is due, and the model sizes that a restore reads."""
    shards = list(layers.stored_shards(catalog.manifest(catalog.head)))
    chain = sum(layers.stored_size(shard.box, shard.chunks) for shard in shards)
    return merge_due(shards, len(catalog.fresh)), chain / sum(shard.box.size for shard in shards)


def _restores(system: DeltaDeck, workload: Workload, rounds: int) -> dict[str, float]:
    seconds = median(trial.restore_seconds(system, workload) for _ in range(rounds))
    return {"restore": seconds, "chain": _state(Catalog(open_store(system.uri)))[1]}


def _footprint(system: DeltaDeck, merger_pid: int) -> dict[str, float]:
    import deltadeck

    idle, peaks = trial.memory(), []
    reader = deltadeck.Checkpointer({"model": system.model}, system.uri, read_only=True)
    reader._store = counted = Counted(reader._store)
    with trial.peak_memory(peaks):
        reader.restore()
    started = time.perf_counter()
    command = [sys.executable, "-m", "deltadeck", "ls", system.uri]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return {
        "ls": time.perf_counter() - started,
        "requests": counted.calls.total(),
        "restore_memory": max(peaks) - idle,
        "memory": trial.memory(without=merger_pid),
        "stored": _stored_bytes(system.uri),
    }


def _stored_bytes(uri: str) -> int:
    if not uri.startswith("s3://"):
        return sum(path.stat().st_size for path in Path(uri).rglob("*") if path.is_file())
    import boto3

    bucket, prefix = uri.removeprefix("s3://").split("/", 1)
    return sum(o.size for o in boto3.resource("s3").Bucket(bucket).objects.filter(Prefix=prefix))
