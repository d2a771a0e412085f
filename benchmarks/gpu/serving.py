"""Lookups from several streams while new checkpoints arrive, and their time beside HPS's scheme."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import numpy as np
import torch

import deltadeck
from benchmarks.serving.hps import Hps
from benchmarks.serving.latency import timed
from benchmarks.serving.workload import Zipf

STREAMS, CACHED, GOAL = 4, 0.1, 4


def run(device, folder, rows=1 << 21, ids=26_000, calls=100, checkpoints=5):
    table, zipf = torch.randn(rows, 128), Zipf(rows, 1.05)
    sizes = {"gpu_cache": int(CACHED * table.nbytes), "host_cache": table.nbytes}
    with deltadeck.Checkpointer({"table": table}, folder / "store") as ckpt:
        ckpt.restore()
        ckpt.save()
        ckpt.wait()
        with deltadeck.EmbeddingServer(
            folder / "store", device=device, poll=None, **sizes
        ) as server:
            batches = zipf.draw(ids * calls).to(device).split(ids)
            compare_with_hps(server, table, zipf.draw(ids * calls * 2), batches)
            serve_from_streams(server, ckpt, table, batches, checkpoints)


def compare_with_hps(server, table, sample, batches):
    for warming in sample.split(len(batches[0])):
        server.lookup("table", warming)
    calls = partial(server.lookup, "table"), Hps(table, CACHED, sample, batches[0].device)
    ours, theirs = np.median(timed(calls, batches), axis=0)
    print(
        f"{len(batches[0]):,} ids: {ours:.0f} us, HPS's scheme {theirs:.0f} us:"
        f" {theirs / ours:.1f} times faster (the goal is {GOAL})"
    )


def serve_from_streams(server, ckpt, table, batches, checkpoints):
    """Each checkpoint writes its step into the rows asked for, so a reply shows its version."""
    device, done, hot = batches[0].device, Event(), torch.cat(batches[:STREAMS]).cpu().unique()

    def publish():
        table[hot] = float(server.checkpoint.step + 1)
        ckpt.step()
        ckpt.save()
        ckpt.wait()
        server.refresh()

    def look_up(ids):
        replies = 0
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            while not (done.is_set() and replies):
                found = server.lookup("table", ids)
                assert bool((found == found.step).all()), f"wrong rows at step {found.step}"
                replies += 1
        return replies

    publish()
    torch.cuda.synchronize(device)
    with ThreadPoolExecutor(STREAMS) as pool:
        replies = pool.map(look_up, batches[:STREAMS])
        try:
            for _ in range(checkpoints):
                publish()
        finally:
            done.set()
        print(f"{sum(replies):,} replies on {STREAMS} streams, each wholly of its checkpoint")
