"""Drives the real catalog, planner, merge and restore code on metadata alone."""

import argparse
import multiprocessing
import pickle
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.metadata import model, rowless
from benchmarks.metadata.rowless import Rowless
from deltadeck.merge import merger
from deltadeck.merge.run import Options, merge
from deltadeck.store.backends.probe import probe
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys, nodes, records
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Commit, RankState, Shard
from deltadeck.store.io import reader
from deltadeck.store.io.sinks import ArraySink
from deltadeck.train.restore.source import Choice, Source
from deltadeck_sidecar.watcher import Watcher

LATENCY = 0.03
UNMERGED = 16


def choose(store):
    data = pickle.dumps(with_catalog(store, lambda catalog: Choice.of(catalog, None)))
    Path(store.uri, "choice").write_bytes(data)
    return f"broadcasts {len(data) / 1000:,.0f} kB"


def plan_rank(store, ranks):
    """All that one rank does between the broadcast and its first read of rows."""
    choice, rank = pickle.loads(Path(store.uri, "choice").read_bytes()), ranks // 2 + 1
    source = Source(choice, rank if ranks == choice.checkpoint.ranks else None, store)
    source.tree_of(rank, nodes.RNG)
    own = {name: box for name, _, box in model.boxes(ranks, rank, choice.checkpoint.ranks)}
    chunks = 0
    for member in ("model", "optimizer"):
        for table, _ in nodes.tables_in(source.tree(member), ()):
            stored = source.describe(table.name)
            if box := own.get(table.name) if table.sharded else stored.boxes[0]:
                shards = source.shards(table.name, [box])
                chunks += sum(
                    len(r.chunks) for r in reader.requests_for(shards, ArraySink(None, box))
                )
    return f"{chunks:,} chunks"


def watch(store):
    return f"merge due: {Watcher(store, lambda: True, 1).look().merge_due}"


def assemble(store):
    """Rank 0's sidecar, when it has yet to work out the newest root."""
    Path(store.uri, max(filter(keys.ROOT.fullmatch, store.list(keys.CATALOG)))).unlink()
    return watch(store)


def poll(store):
    catalog = Catalog(store)
    store.requests.clear()
    return "" if catalog.refreshed() is catalog else "found news"


def fold(store):
    with mock.patch.object(merger, "run_task", rowless.run_task):
        return f"{merge(store, Options(collect=False)).folds:,} shards folded"


def idle_merge(store):
    return "published" if merge(store, Options()).published else ""


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _measure(action, uri, latency, *arguments):
    store = Rowless(uri, latency)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    memory, cpu, wall = _status("VmRSS"), time.process_time(), time.monotonic()
    note = action(store, *arguments)
    cpu, wall = time.process_time() - cpu, f"{time.monotonic() - wall:.2f}" if latency else ""
    cells = f"{store.requests.total():,}", wall, f"{cpu:.3f}", f"{_status('VmHWM') - memory:.0f}"
    return " | ".join((*cells, note))


def report(what, size, *call):
    """Each measurement has a new process, whose memory is counted from after its imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"| {what} | {size} | {pool.submit(_measure, *call).result()} |", flush=True)


def large_run(uri, ranks):
    store, size = Rowless(uri), f"{ranks:,} ranks"
    run = model.Run(store, ranks)
    run.checkpoint()
    merge(store, Options(collect=False))
    for _ in range(UNMERGED):
        run.checkpoint()
    report("Rank 0 chooses a checkpoint", size, choose, uri, LATENCY)
    report("A rank plans its restore", size, plan_rank, uri, LATENCY, ranks)
    report("The same, on a quarter fewer ranks", size, plan_rank, uri, LATENCY, ranks * 3 // 4)
    report("Rank 0's sidecar, for each checkpoint", size, assemble, uri, LATENCY)
    report("An idle server's poll", size, poll, uri, 0)
    report("A merge, but for its rows", size, fold, uri, 0)


def kept_saves(uri, count):
    store, box = Rowless(uri), Box(0, 1024, 0, 4)
    probe(store)
    stamp, tree = timeline.claim(store, None, 1).stamp, nodes.encode({"w": nodes.Table("w")})
    for seq in range(1, count + 1):
        point = Point(1, seq)
        objects = rowless.Objects(lambda number, point=point: keys.part(point, 0, number))
        shard = Shard("w", "float32", (1024,), box, seq, objects.add(box, [(0, 1024)]))
        commit = Commit(seq, time.time(), True, box.size, RankState(tree, [shard]))
        timeline.commit(store, point, 0, records.encode(keys.commit(point, 0), commit), stamp)
        if seq % 100 == 0 or seq == count:
            merge(store, Options(grace=0))
    report("A merge with nothing new", f"{count:,} kept saves", idle_merge, uri, LATENCY)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[128, 1024])
    parser.add_argument("--kept", type=int, nargs="*", default=[50, 5000])
    parser.add_argument("--folder", default="/dev/shm", help="where the store goes for a while")
    options = parser.parse_args()
    print("| What | Of | Requests | Seconds | CPU seconds | MiB | |\n|---|---|--:|--:|--:|--:|---|")
    for scenario, sizes in ((large_run, options.ranks), (kept_saves, options.kept)):
        for size in sizes:
            with tempfile.TemporaryDirectory(dir=options.folder) as uri:
                scenario(uri, size)


if __name__ == "__main__":
    from benchmarks.metadata.__main__ import main as importable  # So that children find its parts.

    importable()
