"""Lookups side by side, and during refreshes. Each lookup has one thread."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np

from benchmarks.serving.workload import TABLE, Zipf, torch_threads, warm_server
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels

SIZES = 26, 2600, 26_000
ROUNDS, SECONDS = 7, 0.15
CHANGED = 1000, 20_000
REFRESHES = 8


def _batches(zipf, count):
    return zipf.draw(count * min(2000, 2_600_000 // count)).split(count)


def thread_lines(run):
    def rate(batches):
        calls, start = 0, time.perf_counter()
        while (took := time.perf_counter() - start) < SECONDS:
            server.lookup(TABLE, batches[calls % len(batches)])
            calls += 1
        return calls / took

    zipf = Zipf(len(run.table), 1.05)
    with torch_threads(1), warm_server(run, zipf, 0.1) as server, ThreadPoolExecutor(2) as pool:
        for count in SIZES:
            own = [_batches(zipf, count) for _ in range(2)]
            rates = np.array(
                [[sum(pool.map(rate, own[:n])) for n in (1, 2)] for _ in range(ROUNDS)]
            )
            one, two = np.median(rates, 0)
            ratio = np.median(rates[:, 1] / rates[:, 0])
            yield {"ids": count, "one thread": one, "two threads": two, "ratio": ratio}


def refresh_lines(run):
    """The server follows a tag over checkpoints made beforehand, so no trainer takes a core."""

    def look_until(pending):
        times = []
        while not pending.done():
            ids, start = next(batches), time.perf_counter()
            server.lookup(TABLE, ids)
            times.append(time.perf_counter() - start)
        return times

    zipf, store = Zipf(len(run.table), 1.05), open_store(str(run.uri))
    labels.tag(store, "served", run.step)
    options = {"step": "served", "poll": None}
    with torch_threads(1), warm_server(run, zipf, 0.1, **options) as server:
        for changed, count in ((changed, count) for changed in CHANGED for count in SIZES):
            batches, quiet, busy, took = cycle(_batches(zipf, count)), [], [], []
            # As in training, the rows that change are mostly those that are looked up.
            steps = [run.change(zipf.distinct(changed)) for _ in range(REFRESHES)]
            with ThreadPoolExecutor(1) as pool:
                for step in steps:
                    labels.tag(store, "served", step)
                    quiet += look_until(pool.submit(time.sleep, 0.1))
                    start, refresh = time.perf_counter(), pool.submit(server.refresh)
                    busy += look_until(refresh)
                    took.append(time.perf_counter() - start)
                    assert refresh.result() == step
            before, during = (np.percentile(times, 99) * 1e6 for times in (quiet, busy))
            head = {"rows changed": changed, "ids": count, "refresh, ms": np.median(took) * 1e3}
            head |= {"quiet p99": before, "p99 in a refresh": during, "ratio": during / before}
            yield head | {"slowest in a refresh": max(busy) * 1e6}
