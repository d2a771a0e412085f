"""Lookups run side by side, and each reply still comes from one checkpoint."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import embedding_bag

from deltadeck.serve.cache import pacing
from deltadeck.serve.cache import shared as shared_tier
from deltadeck.serve.cache.tiers import Tiers
from tests.programs import eventually
from tests.serve.test_following import merge_all
from tests.serve.test_keys import IDS, KEYS, raw_ids
from tests.serve.training import CpuServer

USERS, ITEMS = "model.users", "model.items"
THREADS = 6


def evolve(trainer, steps):
    """Save steps in which rows change, ids are evicted or swap rows, and the table grows."""
    for step in range(steps):
        if step % 3 == 2:
            trainer.grow(users=torch.randn(15, 64), ids=raw_ids(15))
        ids = trainer.tensors["ids"]
        evicted, swapped = trainer.change("users", 150)[:40].split(20)
        ids[evicted], ids[swapped] = raw_ids(20), ids[swapped.flip(0)]
        trainer.save(items=200)


def oracle(trainer):
    """Every id there has been, and for each step the row of each, or zeros if it had none."""
    everyone = torch.cat([tensors[IDS] for tensors in trainer.history.values()]).unique()
    vectors = {step: torch.zeros(len(everyone), 64) for step in trainer.history}
    for step, tensors in trainer.history.items():
        vectors[step][torch.searchsorted(everyone, tensors[IDS])] = tensors[USERS]
    return everyone, vectors


@pytest.mark.parametrize(
    ("cache", "with_valkey"), [("16Ki", False), ("80Ki", False), ("1Mi", False), ("16Ki", True)]
)
@pytest.mark.parametrize("moves", [8, pytest.param(600, marks=pytest.mark.soak)])
def test_no_reply_is_torn_or_mixed_under_evictions_refreshes_and_rollbacks(
    start_trainer, cache, with_valkey, moves, request
):
    trainer = start_trainer(
        users=torch.randn(400, 64), ids=raw_ids(400), items=torch.randn(300, 50)
    )
    evolve(trainer, 7)
    trainer.tag("prod", 1)
    everyone, vectors = oracle(trainer)
    done, seen = threading.Event(), [0] * THREADS

    def look(number):
        random = np.random.default_rng(number)
        while not done.is_set():
            count = 10 * random.choice([1, 30, 200])
            who = torch.from_numpy((random.random(count) ** 3 * len(everyone)).astype(int))
            items, offsets = who % 300, torch.arange(0, count, 10)
            pooled = {USERS: offsets} if number % 2 else None
            found = server.lookup_many({USERS: everyone[who], ITEMS: items}, pooled)
            step = found[USERS].step
            users = vectors[step][who]
            if pooled:
                users = embedding_bag(who, vectors[step], offsets, mode="sum")
            assert torch.equal(found[USERS], users)
            assert torch.equal(found[ITEMS], trainer.history[step][ITEMS][items])
            whole = server.weights(ITEMS)[ITEMS]
            assert torch.equal(whole, trainer.history[whole.step][ITEMS])
            seen[number] = step
            done.wait(0.001)  # The refresh needs the GIL too.

    url = request.getfixturevalue("shared").url if with_valkey else None
    options = {"step": "prod", "keys": KEYS, "default": 0, "shared_cache": url, "poll": None}
    with (
        CpuServer(trainer.uri, host_cache=cache, **options) as server,
        ThreadPoolExecutor(THREADS) as pool,
    ):
        readers = [pool.submit(look, number) for number in range(THREADS)]
        try:
            for turn, step in enumerate(np.random.default_rng(0).integers(1, 9, moves).tolist()):
                trainer.tag("prod", step)
                if turn == 4:
                    merge_all(trainer.uri)
                assert server.refresh() == step
                eventually(lambda step=step: step in seen or any(r.done() for r in readers))
        finally:
            done.set()
        for reader in readers:
            reader.result()
        assert all(seen) and server.stats.answered[USERS].host > 0


def test_a_miss_that_waits_for_valkey_holds_up_neither_hits_nor_the_next_step(
    trainer, shared, monkeypatch
):
    monkeypatch.setattr(shared_tier, "_TIMEOUT_SECONDS", 600)
    options = {"host_cache": "40Ki", "shared_cache": shared.url, "poll": None}
    with CpuServer(trainer.uri, **options) as server, ThreadPoolExecutor(2) as pool:
        server.lookup(ITEMS, [5])
        trainer.save(users=4000)
        hits = server.stats.answered[USERS].host
        shared.process.send_signal(signal.SIGSTOP)
        try:
            waiting = pool.submit(server.lookup, USERS, torch.arange(4000))
            eventually(lambda: server.stats.answered[USERS].host > hits)
            trainer.check(ITEMS, [5], server.lookup(ITEMS, [5]))
            refresh = pool.submit(server.refresh)
            eventually(lambda: server.step == 2)
            trainer.check(USERS, [0, 3999], server.lookup(USERS, [0, 3999]))
            assert not waiting.done()
        finally:
            shared.process.send_signal(signal.SIGCONT)
        assert (waiting.result().step, refresh.result()) == (1, 2)
        trainer.check(USERS, torch.arange(4000), waiting.result())
        trainer.check_all(server)


def test_a_refresh_rests_only_while_lookups_come_and_not_for_ever(monkeypatch):
    def work(lookups_come):
        tiers.was_read, rests[:] = True, []
        with pacing.yielding_to_lookups(tiers):
            for _ in range(1000):
                tiers.was_read |= lookups_come
                abs(0)
        assert sys.getprofile() is None
        return len(rests)

    tiers, rests = Tiers(None, None, None), []
    monkeypatch.setattr(pacing, "_TURN_SECONDS", 0)
    monkeypatch.setattr(
        pacing, "time", SimpleNamespace(perf_counter=time.perf_counter, sleep=rests.append)
    )
    assert work(lookups_come=False) == 1
    assert work(lookups_come=True) == 250
