"""The time of one call, beside what else one might do."""

import time
from functools import partial
from itertools import cycle

import numpy as np
import torch

import deltadeck
from benchmarks.serving.hps import Hps, host_gather
from benchmarks.serving.workload import EXPONENTS, TABLE, WARM_UP, Zipf, cache_size

SHARES = 0.01, 0.5
CALLS = {26: 5000, 26_000: 100, 400_000: 10}
"""For each number of ids, how many calls are timed."""


def timed(calls, *inputs):
    """Microseconds, by batch and call. The calls take turns, so that noise hits all alike.

    `inputs` are the batches of each call, or of them all.
    """
    times = []
    for number in range(len(inputs[0])):
        for turn, (call, batches) in enumerate(zip(calls, cycle(inputs))):
            # Not the batch of the call before, whose rows the processor would have cached.
            ids = batches[number - turn * len(batches) // len(calls)]
            start = time.perf_counter()
            call(ids)
            if ids.is_cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return np.reshape(times, (-1, len(calls))) * 1e6


def rivals(table, share, sample, device):
    if device != "cpu":
        return {"HPS": Hps(table, share, sample, device), "host": partial(host_gather, table)}
    reused = torch.zeros(max(CALLS), table.shape[1])
    outs = {count: reused[:count] for count in CALLS}
    return {
        "index_select": partial(torch.index_select, table, 0),
        "with out=": lambda ids: torch.index_select(table, 0, ids, out=outs[ids.numel()]),
    }


def lines(run, device):
    table = run.table
    for exponent in EXPONENTS:
        zipf = Zipf(len(table), exponent)
        sample = zipf.draw(WARM_UP)
        calls = {n: zipf.draw(n * count).to(device).split(n) for n, count in CALLS.items()}
        for share in SHARES:
            size = cache_size(table, share, device)
            sizes = {"host_cache": size if device == "cpu" else table.nbytes, "gpu_cache": size}
            others = rivals(table, share, sample, device)
            options = {"device": device, "disk": run.disk, "tables": TABLE, **sizes}
            with deltadeck.EmbeddingServer(run.uri, **options) as server:
                for ids in sample.split(26_000):
                    server.lookup(TABLE, ids)
                for count, batches in calls.items():
                    head = {"Zipf": exponent, "cache": f"{share:.0%}", "ids": count}
                    yield head | _measure(server, others, batches)
                    ids = batches[0].cpu()
                    assert torch.equal(server.lookup(TABLE, ids).cpu(), table[ids])


def _measure(server, others, batches):
    answered, tier = server.stats.answered[TABLE], "gpu" if batches[0].is_cuda else "host"
    calls, before = [partial(server.lookup, TABLE), *others.values()], getattr(answered, tier)
    ours, *theirs = timed(calls, batches).T
    hits = (getattr(answered, tier) - before) / len(batches[0]) / len(batches)
    line = {"hits": f"{hits:.1%}", "median": np.median(ours), "p99": np.percentile(ours, 99)}
    return line | dict(zip(others, map(np.median, theirs), strict=True))
