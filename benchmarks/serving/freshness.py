"""What a refresh costs, and how soon a commit is served while lookups run flat out."""

import time

import numpy as np
import torch

import deltadeck
from benchmarks.serving.workload import TABLE, Zipf, cache_size

CHANGED = 100, 1000, 10_000, 100_000
REPEATS = 4


def lines(run, device):
    uri, disk, table = run.uri, run.disk, run.table
    size = cache_size(table, 0.1)
    options = {"device": device, "tables": TABLE, "host_cache": size, "gpu_cache": size}
    batches = Zipf(len(table), 1.05).draw(26_000 * 100).split(26_000)

    def change(count):
        ids = torch.randperm(len(table))[:count]
        run.change(ids)
        return ids

    found = {}
    with deltadeck.EmbeddingServer(uri, disk=disk, poll=None, **options) as server:
        for count in CHANGED:
            times, before = [], server.stats.read_bytes
            for _ in range(REPEATS):
                ids, start = change(count), time.perf_counter()
                server.refresh()
                times.append(time.perf_counter() - start)
                assert torch.equal(server.lookup(TABLE, ids).cpu(), table[ids])
            read = (server.stats.read_bytes - before) // REPEATS
            found[count] = {"bytes read": read, "refresh, ms": np.median(times) * 1e3}

    with deltadeck.EmbeddingServer(uri, disk=disk, **options) as server:

        def look_until_after(step):
            longest = 0
            while True:
                for ids in batches:
                    start = time.perf_counter()
                    served, now = server.lookup(TABLE, ids).step, time.perf_counter()
                    longest = max(longest, now - start)
                    if served > step:
                        return now, longest

        for count in CHANGED:
            delays, pauses = [], []
            for _ in range(REPEATS):
                step = server.step
                change(count)
                committed = time.perf_counter()
                served, longest = look_until_after(step)
                delays.append(served - committed)
                pauses.append(longest)
            worst = {"served after, ms": max(delays) * 1e3, "slowest lookup, ms": max(pauses) * 1e3}
            yield {"rows changed": count} | found[count] | worst
