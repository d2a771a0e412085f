"""Which rows the caches keep, and how much memory they take."""

import functools
import tracemalloc

import numpy as np
import pytest
import torch

from deltadeck.serve.cache.sets import EPOCH, HALF_LIFE, SLOT_BYTES, WAYS
from tests.serve.test_lookups import USERS, fastest
from tests.serve.training import CpuServer

SLOT = 32 + SLOT_BYTES


def hits(server, ids):
    before = fastest(server, USERS)
    server.lookup(USERS, ids)
    return fastest(server, USERS) - before


def one_set(kind, uri):
    return kind(uri, tables=USERS, host_cache=WAYS * SLOT, gpu_cache=WAYS * SLOT)


def test_frequent_rows_outlast_a_scan_and_give_way_to_recent_ones(finished, kind):
    old, new = list(range(100, 112)), list(range(200, 212))
    with one_set(kind, finished.uri) as server:
        for _ in range(8):
            server.lookup(USERS, old)
        for start in range(1000, 1032, 4):
            server.lookup(USERS, range(start, start + 4))
        assert hits(server, old) == 12
        for start in range(2000, 2400, 20):
            server.lookup(USERS, [*new, *range(start, start + 20)])
        for _ in range(4):
            server.lookup(USERS, new)
        assert hits(server, new) == 12


def test_a_hot_row_stays_when_scores_are_scaled_back(finished, kind):
    misses = EPOCH * HALF_LIFE * WAYS
    with one_set(kind, finished.uri) as server:
        for _ in range(8):
            server.lookup(USERS, [3999])
        assert all(
            hits(server, [3999] * 4 + [*range(n, n + 40)]) >= 4 for n in range(0, misses + 200, 40)
        )


def gain_on_lru(server, slots, rows, exponent, calls, size):
    """How many more hits the server has than an exact LRU cache, once both are warm."""
    random, lru = np.random.default_rng(0), functools.lru_cache(slots)(int)
    odds = random.permutation(np.arange(1, rows + 1) ** -exponent)
    for part in random.choice(rows, (2, calls, size), p=odds / odds.sum()):
        before = lru.cache_info().hits
        ours = sum(hits(server, ids) for ids in part)
        for row in part.ravel().tolist():
            lru(row)
    return ours - (lru.cache_info().hits - before)


@pytest.mark.parametrize("slots", [48, 400, 2000])
@pytest.mark.parametrize("exponent", [1.05, 1.2])
def test_the_hit_rate_is_at_least_that_of_exact_lru(finished, slots, exponent):
    with CpuServer(finished.uri, tables=USERS, host_cache=slots * SLOT) as server:
        assert gain_on_lru(server, slots, 4000, exponent, calls=1500, size=64) >= 0


def test_threads_that_share_a_large_lookup_cost_each_other_few_hits(start_trainer):
    trainer, size = start_trainer(users=torch.zeros(200_000, 128)), 5000 * (512 + SLOT_BYTES)
    with CpuServer(trainer.uri, tables=USERS, host_cache=size) as server:
        assert gain_on_lru(server, 5000, 200_000, 1.05, calls=20, size=26_000) >= 0


def test_the_host_cache_stays_within_its_size(start_trainer):
    trainer = start_trainer(users=torch.randn(200_000, 8), items=torch.randn(100_000, 16))
    tracemalloc.start()
    try:
        with CpuServer(trainer.uri, host_cache="1Mi", poll=None) as server:
            trainer.check_all(server)
            arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
            held = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    finally:
        tracemalloc.stop()
    assert 0.9 * 2**20 < sum(trace.size for trace in held) <= 2**20
