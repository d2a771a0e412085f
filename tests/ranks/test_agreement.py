"""Ranks cut at the same step, and say so when they cannot."""

import itertools
import os
import re
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as distributed
from torch.distributed.device_mesh import init_device_mesh

import deltadeck
from deltadeck.train.capture.stager import Stager
from tests import minio
from tests.exact import assert_same, deep_copy
from tests.programs import eventually, steps
from tests.ranks import jobs, torchrec_jobs
from tests.ranks.jobs import whole
from tests.ranks.test_resuming import resume

pytestmark = pytest.mark.xdist_group("ranks")


def cut_by_the_clock(uri):
    job, cuts = jobs.ddp(), {}
    every = ["0.1s", "1h"][dist.get_rank()]  # Rank 0's clock decides.
    with deltadeck.Checkpointer(job.state, uri, every=every) as ckpt:
        while len(cuts) < 3:
            job.train()
            ckpt.step()
            if ckpt.stats.checkpoints > len(cuts):
                cuts[len(cuts)] = deep_copy(job.state)
    return list(cuts.values()), ckpt.stats.written_bytes


def test_ranks_cut_together_by_the_clock_and_store_replicas_once(on_ranks, folder_uri):
    (cuts, written), (others, written_again) = on_ranks(2, cut_by_the_clock, folder_uri)
    assert_same(others, cuts)
    assert_same([deltadeck.load(folder_uri, step, rank=1) for step in steps(folder_uri)], cuts)
    assert written - written_again > 2 * cuts[0]["model"]["module.0.weight"].nbytes


def terminated(uri):
    counter = torch.zeros(())
    with deltadeck.Checkpointer({"counter": counter}, uri, every="1h") as ckpt:
        for step in itertools.count(ckpt.restore()):
            counter += 1
            if (step, dist.get_rank()) == (50, 2):
                os.kill(os.getpid(), signal.SIGTERM)
            ckpt.step()


def test_sigterm_on_one_rank_saves_and_stops_them_all(outcomes, folder_uri):
    assert [rank.code for rank in outcomes(3, terminated, folder_uri)] == [143] * 3
    [step] = steps(folder_uri)
    assert deltadeck.load(folder_uri)["counter"] == step > 50


def precopied(uri):
    table = torch.randn([10, 200_000][dist.get_rank()], 64)
    with deltadeck.Checkpointer({"table": table}, uri, every=1) as ckpt:
        while not ckpt.stats.checkpoints:
            table[torch.randint(len(table), (4,))] += 1
            ckpt.step()
    assert ckpt.stats.checkpoints == 1
    assert_same(deltadeck.load(uri, rank=dist.get_rank())["table"], table)


def test_all_ranks_wait_for_the_precopy_of_one(on_ranks, folder_uri, monkeypatch):
    monkeypatch.setenv("DELTADECK_ARENA", "24Mi")
    on_ranks(2, precopied, folder_uri)
    [step] = steps(folder_uri)
    assert step > 1


def dies_before_its_commit(uri):
    job = torchrec_jobs.tables()

    def commits():
        return list(Path(uri).glob("objects/commit-*"))

    def die(*_):
        eventually(lambda: commits() != before)
        os.kill(os.getpid(), signal.SIGKILL)

    with deltadeck.Checkpointer(job.state, uri, every=3) as ckpt:
        for step in range(7):
            job.train()
            if step == 5:
                ckpt.wait()
                dist.barrier()
                before = commits()
                if dist.get_rank() == 1:
                    Stager.commit = die
            ckpt.step()


def test_a_rank_that_dies_before_its_commit_leaves_the_step_before(outcomes, on_ranks, folder_uri):
    assert outcomes(2, dies_before_its_commit, folder_uri)[1].code == -signal.SIGKILL
    assert steps(folder_uri) == [3]
    start, _, _, saved = on_ranks(2, resume, torchrec_jobs.tables, folder_uri, 6)[0]
    again, restored, _, _ = on_ranks(2, resume, torchrec_jobs.tables, folder_uri, 6)[0]
    assert (start, again) == (3, 6)
    assert_same(restored, saved)


def large_table(uri):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    table = distributed.zeros(144 << 10, 256, device_mesh=mesh, placements=[distributed.Shard(0)])
    with deltadeck.Checkpointer({"table": table}, uri) as ckpt:
        if not ckpt.restore():
            ckpt.step()


def test_each_rank_reads_its_share_and_at_most_a_block_at_each_end(outcomes, on_ranks, folder_uri):
    on_ranks(2, large_table, folder_uri)
    for rank in outcomes(5, large_table, folder_uri):
        assert 144 / 5 <= float(re.search(r"read ([\d.]+) MiB", rank.log)[1]) <= 144 / 5 + 8


def own_state(uri, exclude):
    state = {"tensor": torch.zeros(3), "seen": torch.tensor(dist.get_rank())}
    with deltadeck.Checkpointer(state, uri) as ckpt:
        ckpt.restore(exclude=exclude)
        state["tensor"] += 1
        ckpt.step()
    return whole(state)["tensor"]


def test_state_that_differs_by_rank_refuses_a_new_world_unless_excluded(
    outcomes, on_ranks, folder_uri
):
    on_ranks(2, own_state, folder_uri, [])
    for rank in outcomes(3, own_state, folder_uri, []):
        assert "seen differs from rank to rank" in str(rank.value)
    assert on_ranks(3, own_state, folder_uri, ["seen"])[2].tolist() == [2, 2, 2]


def reads_alone(uri):
    own_state(uri, [])
    if dist.get_rank() == 1:
        state = {"seen": torch.tensor(9)}
        with deltadeck.Checkpointer(state, uri, read_only=True) as ckpt:
            return ckpt.restore(), state["seen"].item()
    return None


def test_one_rank_alone_may_read_its_own_unsharded_state(on_ranks, folder_uri):
    assert on_ranks(2, reads_alone, folder_uri) == [None, (1, 1)]


class Holder:
    def __init__(self, dimension):
        mesh, placements = init_device_mesh("cpu", (2,)), [distributed.Shard(dimension)]
        self.tensor = distributed.distribute_tensor(torch.randn(8, 8), mesh, placements)

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


def reads_other_shards(uri):
    saved, restored = Holder(0), Holder(1)
    with deltadeck.Checkpointer({"holder": saved}, uri) as ckpt:
        ckpt.step()
    with deltadeck.Checkpointer({"holder": restored}, uri, read_only=True) as ckpt:
        ckpt.restore()
    assert_same(restored.tensor.full_tensor(), saved.tensor.full_tensor())


def test_readers_of_any_object_with_sharded_tensors_work_together(on_ranks, folder_uri):
    on_ranks(2, reads_other_shards, folder_uri)


def made_on_one_rank(uri):
    state = jobs.fsdp2().state
    for read_only in (False, True) if dist.get_rank() == 0 else ():
        with pytest.raises(deltadeck.ConfigError, match=r"rank\(s\) \[1\] to make their"):
            deltadeck.Checkpointer(state, uri, read_only=read_only, timeout="0.3s")
    dist.barrier()
    with deltadeck.Checkpointer(state, uri) as ckpt:
        return ckpt.restore()


def test_a_checkpointer_made_on_one_rank_names_the_absent_ones(on_ranks, folder_uri):
    assert on_ranks(2, made_on_one_rank, folder_uri) == [0, 0]


def saves_on_one_rank(uri):
    with deltadeck.Checkpointer({"tensor": torch.zeros(3)}, uri, every="1h") as ckpt:
        for step in range(200):
            ckpt.step()
            if (step, dist.get_rank()) == (20, 0):
                ckpt.save()


def test_a_save_on_one_rank_only_is_an_error_on_all(outcomes, folder_uri):
    for rank in outcomes(2, saves_on_one_rank, folder_uri):
        assert "every rank must call" in str(rank.value), rank.log


class Failing(torch.nn.Module):
    def state_dict(self):
        return {"inverse": 1 / dist.get_rank()}


def fails_on_one_rank(uri):
    with deltadeck.Checkpointer({"thing": Failing()}, uri, every=1) as ckpt:
        ckpt.step()


def test_an_error_in_one_ranks_state_dict_reaches_the_others(outcomes, folder_uri):
    first, second = outcomes(2, fails_on_one_rank, folder_uri)
    assert isinstance(first.value, ZeroDivisionError)
    assert "rank 0 failed: ZeroDivisionError" in str(second.value)


def uses_a_store_of_its_own(uri, variables):
    os.environ.update(variables[dist.get_rank()])
    with pytest.raises(deltadeck.ConfigError) as refusal:
        deltadeck.Checkpointer({"tensor": torch.zeros(3)}, uri.format(dist.get_rank()))
    return str(refusal.value)


def test_ranks_that_name_different_stores_are_refused(on_ranks, tmp_path):
    for message in on_ranks(2, uses_a_store_of_its_own, f"{tmp_path}/{{}}", [{}, {}]):
        assert f"rank 1 does not find in {tmp_path}/1 what rank 0 wrote to {tmp_path}/0" in message


def test_one_uri_that_is_another_store_on_each_rank_is_refused(on_ranks, s3_uri, tmp_path):
    with minio.running(tmp_path) as other:
        for message in on_ranks(2, uses_a_store_of_its_own, s3_uri, [{}, other]):
            assert "use a store that every node shares" in message
