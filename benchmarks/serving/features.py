"""What raw ids cost beside row numbers, and pooled lookups beside `embedding_bag`."""

from functools import partial

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from benchmarks.serving.latency import timed
from benchmarks.serving.workload import IDS, TABLE, Zipf, warm_server

CALLS = {26: 3000, 2600: 400, 26_000: 60}
BAG = 26


def _cache(share):
    return "whole" if share > 1 else f"{share:.0%}"


def key_lines(runs):
    for run, share in ((run, share) for run in runs for share in (0.5, 1.1)):
        zipf = Zipf(len(run.table), 1.05)
        with warm_server(run, zipf, share, keys={TABLE: IDS}) as server:
            for count, calls in CALLS.items():
                rows = zipf.draw(2 * count * calls).view(2, calls, count)
                by_row, by_id = (
                    partial(server.lookup, TABLE, by_row=True),
                    partial(server.lookup, TABLE),
                )
                assert torch.equal(by_id(run.ids[rows[0, 0]]), run.table[rows[0, 0]])
                times = timed([by_row, by_id], rows[0].unbind(), run.ids[rows[1]].unbind())
                row, raw = np.median(times, 0)
                head = {"row bytes": run.table[0].nbytes, "cache": _cache(share), "ids": count}
                yield head | {"by row": row, "by raw id": raw, "ratio": raw / row}


def pooled_lines(runs):
    for run, share in ((run, share) for run in runs for share in (0.5, 1.1)):
        zipf = Zipf(len(run.table), 1.05)
        with warm_server(run, zipf, share) as server:
            for count, calls in CALLS.items():
                batches, offsets = (
                    zipf.draw(count * calls).split(count),
                    torch.arange(0, count, BAG),
                )
                ours = partial(server.lookup, TABLE, offsets=offsets)
                theirs = partial(embedding_bag, weight=run.table, offsets=offsets, mode="sum")
                for ids in 2 * batches:  # This also caches their rows.
                    assert torch.equal(ours(ids), theirs(ids))
                served, plain = np.median(timed([ours, theirs], batches), 0)
                head = {"row bytes": run.table[0].nbytes, "cache": _cache(share), "ids": count}
                yield head | {"pooled": served, "embedding_bag": plain, "ratio": served / plain}
