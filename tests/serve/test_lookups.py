"""What a lookup answers, from the host tiers and from the GPU's kernels."""

import os

import numpy as np
import pytest
import torch

from deltadeck import ConfigError, DeltaDeckError, NoCheckpoint
from tests.exact import assert_same
from tests.programs import eventually
from tests.serve.training import CpuServer, GpuServer

USERS, ITEMS = "model.users", "model.items"


def fastest(server, table):
    answered = server.stats.answered[table]
    return answered.gpu if isinstance(server, GpuServer) else answered.host


@pytest.mark.parametrize("cache", ["0", "40Ki", "1Mi"])
def test_rows_of_every_type_and_width_are_exact_at_any_cache_size(finished, kind, cache):
    tensors = finished.history[2]
    with kind(finished.uri, host_cache=cache, gpu_cache=cache) as server:
        for names in (["users", "items", "codes", "wide", "cubes", "bias"], ["users", "wide"]):
            ids = {f"model.{n}": torch.randint(len(tensors[f"model.{n}"]), (4, 9)) for n in names}
            for _ in ("missed", "cached"):
                for name, rows in server.lookup_many(ids).items():
                    finished.check(name, ids[name], rows)
        assert fastest(server, USERS) > 36 if cache != "0" else fastest(server, USERS) == 0


def test_ids_may_be_a_list_an_array_or_a_tensor_of_any_shape(finished, kind):
    users, column = finished.history[2][USERS], torch.arange(20).view(5, 4)[:, 1]
    frozen = np.frombuffer(np.array([4, 2]).tobytes(), np.int64)
    with kind(finished.uri, gpu_cache="40Ki") as server:
        for ids in (
            *(7, [3, 3, 1], [[1, 2], [3, 4]], range(5), [], frozen, np.arange(9)[::-3]),
            *(np.array([9, 8], np.uint64), column, column.int(), torch.tensor(5), torch.tensor([])),
        ):
            rows = server.lookup(USERS, ids)
            assert (type(rows), rows.step) == (torch.Tensor, 2)
            assert_same(rows.cpu(), users[torch.tensor(np.asarray(ids).astype(np.int64))])


def test_a_large_lookup_that_threads_share_is_exact(finished):
    ids = torch.randint(4000, (300_000,))
    with CpuServer(finished.uri, host_cache="100Ki") as server:
        finished.check(USERS, ids, server.lookup(USERS, ids))
        answered = server.stats.answered[USERS]
        assert answered.host + answered.disk == len(ids)
        ids[-1] = 4000
        with pytest.raises(DeltaDeckError, match="no row 4000"):
            server.lookup(USERS, ids)


def test_writing_to_a_reply_does_not_reach_the_server(finished, kind):
    with kind(finished.uri) as server:
        server.lookup(USERS, [1]).zero_()
        server.weights(USERS)[USERS].zero_()
        finished.check(USERS, [1], server.lookup(USERS, [1]))


def test_dense_weights_come_whole_with_their_step(finished):
    with CpuServer(finished.uri) as server:
        weights = server.weights(server.tables)
    assert_same(weights, finished.history[2])
    assert {tensor.step for tensor in weights.values()} == {2}


def test_a_bad_lookup_is_an_error_that_names_the_cause(finished, kind):
    with kind(finished.uri, gpu_cache="40Ki", host_cache="40Ki") as server:
        for table, ids, message in [
            ("model.user", [0], "no table 'model.user'.*nearest are model.users"),
            ("model.scale", [0], "no rows"),
            (USERS, [1, 4000], "rows 0 to 3999 at step 2, so no row 4000"),
            (USERS, [-1], "no row -1"),
            (USERS, [(1 << 32) + 1], "no row 4294967297"),
            (USERS, [(1 << 64) - 1], "so no row"),
            (USERS, [1 << 70], "give integers"),
            (USERS, torch.tensor([1.0]), "give integers"),
            (USERS, [True], "give integers"),
            (USERS, [[1], [2, 3]], "not an array of integers"),
        ]:
            with pytest.raises(DeltaDeckError, match=message):
                server.lookup(table, ids)
        finished.check(USERS, [1], server.lookup(USERS, [1]))
    with pytest.raises(DeltaDeckError, match="closed"):
        server.lookup(USERS, [1])


def test_a_default_vector_answers_what_does_not_exist_and_is_marked(finished, kind):
    default = {ITEMS: 0.5, "model.new": [1, 2], "model.codes": [1, 2]}
    with kind(finished.uri, default=default, gpu_cache="40Ki") as server:
        for _ in ("missed", "cached"):
            rows = server.lookup(ITEMS, [[3000, 7], [-1, 3000]]).cpu()
            assert_same(rows[0, 1], finished.history[2][ITEMS][7])
            assert (rows == 0.5).all(2).tolist() == [[True, False], [True, True]]
        assert server.lookup(ITEMS, [7, -1]).defaulted.tolist() == [False, True]
        new = server.lookup("model.new", [5])
        assert (new.tolist(), new.defaulted.tolist()) == ([[1, 2]], [True])
        with pytest.raises(DeltaDeckError, match="no row -1"):
            server.lookup(USERS, [-1])
        with pytest.raises(DeltaDeckError, match=r"default vector has shape \(2,\)"):
            server.lookup("model.codes", [-1])


def test_async_insertion_marks_misses_only_above_its_hit_rate(finished, kind):
    hot, sizes = list(range(3000, 3019)), {"host_cache": "20Ki", "gpu_cache": "20Ki"}
    with kind(finished.uri, tables=USERS, async_above=0.9, default=7, **sizes) as server:
        finished.check(USERS, hot, server.lookup(USERS, hot))
        rows = server.lookup(USERS, [*hot, 3999])
        assert rows.defaulted.tolist() == [False] * 19 + [True]
        assert rows[19].tolist() == [7] * 8
        assert_same(rows[:19].cpu(), finished.history[2][USERS][hot])
        eventually(lambda: server.lookup(USERS, [*hot, 3999]).defaulted is None)
        finished.check(USERS, [*hot, 3999], server.lookup(USERS, [*hot, 3999]))


def test_the_gpu_tier_fetches_a_repeated_id_once(finished, device):
    with GpuServer(finished.uri, gpu_cache="40Ki", host_cache=0) as server:
        ids = [5, 6] * 50
        finished.check(USERS, ids, server.lookup(USERS, ids))
        assert server.stats.answered[USERS].disk == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_cache": "lots"}, "host_cache"),
        ({"poll": "0s"}, "poll"),
        ({"async_above": 90}, "from 0 to 1"),
        ({"default": "zeros"}, "default"),
        ({"tables": "emb"}, "no tensor of step 2 matches emb"),
        ({"shared_cache": "http://:secret@127.0.0.1"}, "^shared_cache is not a URL[^@]*$"),
    ],
)
def test_a_bad_option_is_refused_by_name(finished, options, message):
    with pytest.raises(ConfigError, match=message):
        CpuServer(finished.uri, **options)


def test_a_forked_child_is_refused_since_it_cannot_follow(finished):
    with CpuServer(finished.uri) as server:
        if (child := os.fork()) == 0:
            try:
                server.lookup(USERS, [1])
            except DeltaDeckError as error:
                os._exit(0 if "parent process" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        finished.check(USERS, [1], server.lookup(USERS, [1]))


def test_an_empty_store_is_an_error(tmp_path):
    with pytest.raises(NoCheckpoint, match="holds no checkpoint"):
        CpuServer(tmp_path)
