"""Lookups on a GPU whose kernel reads the rows that it lacks from the host's cache."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest
import torch

from deltadeck.serve.cache.lookups import BadLookup
from tests.exact import assert_same
from tests.serve.training import GpuServer

USERS = "model.users"


@contextmanager
def serving(trainer, device, **options):
    with GpuServer(trainer.uri, poll=None, **options) as server, torch.cuda.device(device):
        yield server


def test_a_missed_row_is_cached_once_however_often_it_is_named(trainer, device):
    first, repeated = torch.arange(10), torch.arange(10, 20).repeat(13)
    with serving(trainer, device, tables=USERS, gpu_cache="4Ki") as server:
        answered = server.stats.answered[USERS]
        for ids in (first, repeated, first, repeated):
            trainer.check(USERS, ids, server.lookup(USERS, ids.to(device)))
        assert (answered.host, answered.gpu) == (140, 140)


@pytest.mark.parametrize("gpu_cache", ["4Ki", "1Mi"])
def test_an_id_out_of_range_gets_the_default_or_an_error(trainer, device, gpu_cache):
    ids = torch.tensor([[3, -1], [4000, 3999]], device=device)
    expected = trainer.tensors["users"][[3, 0, 0, 3999]].view(2, 2, 8)
    expected[0, 1] = expected[1, 0] = 7
    with serving(trainer, device, gpu_cache=gpu_cache, default={USERS: 7}) as server:
        both = server.lookup_many({"model.items": ids[:1, :1], USERS: ids})
        for rows in (server.lookup(USERS, ids), both[USERS]):
            assert_same(rows.cpu(), expected)
            assert rows.defaulted.tolist() == [[False, True], [True, False]]
        assert both["model.items"].defaulted is None
        assert server.stats.answered[USERS].default == 4
        with pytest.raises(BadLookup, match="no row -1"):
            server.lookup("model.items", ids)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter has no races")
@pytest.mark.parametrize("host_cache", ["64Ki", "1Gi"])
def test_a_tiny_cache_under_many_streams_gives_no_wrong_row(start_trainer, device, host_cache):
    trainer, done = start_trainer(users=torch.randn(20_000, 200)), Event()

    def look_up(seed):
        random, replies = torch.Generator().manual_seed(seed), 0
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set() or replies < 200:
                ids = (torch.rand(5000, generator=random) ** 6 * 19_999).long()
                trainer.check(USERS, ids, server.lookup(USERS, ids.to(device)))
                replies += 1

    sizes = {"gpu_cache": "256Ki", "host_cache": host_cache}
    with serving(trainer, device, **sizes) as server, ThreadPoolExecutor(4) as pool:
        clients = pool.map(look_up, range(4))
        try:
            for _ in range(10):
                assert trainer.save(users=2000) == server.refresh()
        finally:
            done.set()
        list(clients)
        assert server.stats.answered[USERS].gpu > 0
