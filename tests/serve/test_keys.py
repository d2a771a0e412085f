"""Lookups by raw id, and tables that grow."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deltadeck import ConfigError, DeltaDeckError
from deltadeck.mirror import disk
from deltadeck.serve.cache import key_kernels
from deltadeck.serve.cache.index import Index
from deltadeck.serve.cache.memory import Memory
from tests.exact import assert_same
from tests.serve.test_lookups import fastest
from tests.serve.training import CpuServer

USERS, IDS = "model.users", "model.ids"
KEYS = {USERS: IDS}


def raw_ids(count):
    return torch.randint(-(1 << 62), 1 << 62, (count,))


@pytest.fixture
def keyed(start_trainer):
    return start_trainer(users=torch.randn(2000, 8), ids=raw_ids(2000))


def check_keys(trainer, server, rows=slice(None)):
    found = server.lookup(USERS, trainer.tensors["ids"][rows])
    assert found.step == trainer.step
    trainer.check(USERS, rows, found)


@pytest.mark.parametrize("cache", ["0", "200Ki"], ids=["index on disk", "index in memory"])
def test_an_evicted_id_never_gets_its_successors_row(keyed, kind, cache):
    ids, some = keyed.tensors["ids"], slice(0, 60)
    with kind(keyed.uri, keys=KEYS, host_cache=cache, gpu_cache="20Ki", poll=None) as server:
        check_keys(keyed, server, some)
        evicted = ids[:20].clone()
        ids[:20], ids[20:40] = raw_ids(20), ids[20:40].flip(0)
        keyed.tensors["users"][:40] += 1
        keyed.save()
        server.refresh()
        check_keys(keyed, server, some)
        for id_ in evicted[:3].tolist():
            with pytest.raises(DeltaDeckError, match=f"no row for the id {id_} at step 2"):
                server.lookup(USERS, [ids[50], id_])
        keyed.check(USERS, [5], server.lookup(USERS, [5], by_row=True))


def test_an_unknown_id_gets_the_default_and_one_of_several_rows_is_unknown(start_trainer, kind):
    ids = torch.tensor([0, -1, 7, -1, -(1 << 63), (1 << 63) - 1, -1, *range(100, 130)])
    trainer = start_trainer(users=torch.arange(37.0)[:, None], ids=ids[:, None])
    with kind(trainer.uri, keys=KEYS, tables=USERS, default=-5, poll=None) as server:
        asked = [7, 0, -1, 1, -(1 << 63), (1 << 63) - 1]
        rows = server.lookup(USERS, asked)
        assert rows.flatten().tolist() == [2, 0, -5, -5, 4, 5]
        assert rows.defaulted.tolist() == [False, False, True, True, False, False]
        assert server.lookup(USERS, np.array([1 << 63], np.uint64)).item() == 4
        ids[1], ids[6] = 1, 7
        trainer.save()
        server.refresh()
        assert server.lookup(USERS, asked).flatten().tolist() == [-5, 0, 3, 1, 4, 5]


@settings(max_examples=60)
@given(st.lists(st.dictionaries(st.integers(0, 39), st.integers(-3, 60)), max_size=8))
def test_an_index_that_follows_changes_equals_one_made_anew(changes):
    def entries(index):
        lines = index.memory[: 64 * index.size].reshape(-1, 64)
        keys, values = lines[:, :40].view(np.int64), lines[:, 40:60].view(np.uint32)
        return sorted(zip(keys[values > 0].tolist(), values[values > 0].tolist(), strict=True))

    zeros, keys = Memory(shared=False).zeros, np.arange(40)
    index = Index(40 // key_kernels.SLOTS * 2, zeros)  # With no slot to spare.
    index.toggle(keys, np.arange(40))
    for change in changes:
        rows, new = np.array(list(change), np.int64), np.array(list(change.values()), np.int64)
        delta = Index(2 * len(rows), zeros)
        delta.toggle(keys[rows], rows, -1, index)
        delta.toggle(new, rows, 1, index)
        keys[rows] = new
        index.apply(delta)
        assert entries(index) == entries(Index.of_positions(keys, zeros))
    index.toggle(keys, np.arange(40), -1)  # Each key is found where it lies.
    assert {value for _, value in entries(index)} == {key_kernels.UNUSABLE}


@pytest.mark.parametrize("cache", ["40Ki", "2Mi"], ids=["in part", "whole"])
def test_a_table_that_grows_is_read_by_deltas_and_keeps_its_cache(start_trainer, kind, cache):
    trainer = start_trainer(users=torch.randn(8000, 16), ids=raw_ids(8000))
    hot, sizes = slice(5000, 5020), {"host_cache": cache, "gpu_cache": cache}
    with kind(trainer.uri, keys=KEYS, poll=None, **sizes) as server:
        for more in (10, 300, 1500):
            check_keys(trainer, server, hot)
            trainer.grow(users=torch.randn(more, 16), ids=raw_ids(more))
            trainer.save()
            hits, size = fastest(server, USERS), server.stats.read_bytes
            server.refresh()
            assert server.stats.read_bytes - size < more * 80 + 1000
            check_keys(trainer, server, hot)
            assert fastest(server, USERS) - hits == 20
            check_keys(trainer, server, slice(-10, None))


@pytest.mark.parametrize("pack_bytes", [64 << 20, 1000], ids=["small", "with a file of its own"])
def test_a_table_may_shrink_and_grow_again(keyed, shared, tmp_path, monkeypatch, pack_bytes):
    monkeypatch.setattr(disk, "_PACK_BYTES", pack_bytes)
    options = {"keys": KEYS, "host_cache": "40Ki", "disk": tmp_path / "disk", "default": 0}
    with CpuServer(keyed.uri, shared_cache=shared.url, poll=None, **options) as server:
        for kept, more in [(2000, 500), (2300, 0), (2300, 100), (2200, 4000), (50, 0)]:
            dropped = keyed.tensors["ids"][kept:]
            keyed.tensors = {name: tensor[:kept].clone() for name, tensor in keyed.tensors.items()}
            keyed.grow(users=torch.randn(more, 8), ids=raw_ids(more))
            keyed.save(users=5)
            server.refresh()
            for _ in ("missed", "cached"):
                check_keys(keyed, server)
            assert_same(server.lookup(USERS, dropped), torch.zeros(len(dropped), 8))
    with CpuServer(keyed.uri, **options) as server:
        check_keys(keyed, server)
        assert server.stats.read_bytes == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.ids", 'write "auto", or map'),
        ("auto", "none of TorchRec's managed-collision tables"),
        ({"model.user": "model.codes"}, "model.user, which step 2 does not serve"),
        ({USERS: "model.ids"}, "model.ids, which step 2 does not have"),
        ({USERS: "model.codes"}, r"uint8 of shape \(2000, 3\).*each of its 4,000 rows"),
        ({"model.bias": "model.bias"}, "float32"),
    ],
)
def test_keys_that_do_not_fit_are_refused_by_name(finished, keys, message):
    with pytest.raises(ConfigError, match=message):
        CpuServer(finished.uri, keys=keys)
