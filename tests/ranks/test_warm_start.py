"""Warm starts of sharded models, on another number of ranks."""

import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels
from tests.exact import assert_same
from tests.ranks import jobs, torchrec_jobs
from tests.ranks.jobs import whole
from tests.ranks.test_resuming import resume

pytestmark = pytest.mark.xdist_group("ranks")


def period(build, uri, start, steps=6, dies_at=None):
    """The step that it began at, and its state before the restore, after it, and at the end."""
    job = build()
    initial = whole(job.state)
    with deltadeck.Checkpointer(job.state, uri, every=2, init_from=start) as ckpt:
        first, restored = ckpt.restore(), whole(job.state)
        for step in range(first, steps):
            job.train()
            if step == dies_at:
                ckpt.wait()
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            ckpt.step()
    return first, initial, restored, whole(job.state)


def assert_taken_over(restored, initial, saved, rows=None, fresh=()):
    """Old rows are yesterday's. All else is as the program made it, or zero if it had not."""
    assert restored.keys() >= {name for name in saved if not any(part in name for part in fresh)}
    for name, tensor in restored.items():
        expected = initial.get(name, torch.zeros_like(tensor)).clone()
        if name in saved and not any(part in name for part in fresh):
            old = saved[name].to(expected.dtype)
            if "column_wise.momentum1" in name:  # It has all rows once for each column shard.
                expected.view(2, -1)[:, : len(old) // 2] = old.view(2, -1)
            elif old.shape == expected.shape:
                expected = old
            elif rows is None:
                expected[: len(old)] = old
            else:
                expected[rows >= 0] = old[rows[rows >= 0]]
        assert_same(tensor, expected, name)


@pytest.mark.parametrize("dtensors", [False, True])
def test_torchrec_grows_and_gains_a_feature_from_two_ranks_to_three_despite_a_kill(
    outcomes, on_ranks, tmp_path, dtensors
):
    names = torchrec_jobs.SHARDINGS
    build = partial(torchrec_jobs.tables, "EXACT_ROWWISE_ADAGRAD", dtensors=dtensors)
    monday = tmp_path / "monday"
    saved = on_ranks(2, resume, build, monday, 3)[0][-1]
    labels.tag(open_store(monday), "prod", 3)
    on_ranks(2, resume, build, monday, 4)

    plan = {"country": "table_wise"}
    grown = partial(build, names=(*names, "country"), plan=plan, rows=3500)
    start = deltadeck.WarmStart(monday, "prod", new=["*.country"], exclude=["model.top.1.weight"])
    first, initial, restored, unbroken = on_ranks(3, period, grown, tmp_path / "a", start)[0]
    assert first == 0
    assert_taken_over(restored, initial, saved, fresh=["top.1.weight"])
    if not dtensors:
        outcomes(3, period, grown, tmp_path / "b", start, 6, 3)
        first, _, _, resumed = on_ranks(3, period, grown, tmp_path / "b", start)[0]
        assert first == 2
        assert_same(resumed, unbroken)


@pytest.mark.parametrize("build", [jobs.fsdp2, jobs.ddp])
def test_fsdp2_and_ddp_grow_and_are_renumbered(on_ranks, tmp_path, build):
    saved = on_ranks(2, resume, build, tmp_path / "old", 3)[0][-1]
    order = torch.randperm(1002, generator=torch.Generator().manual_seed(0))[:700] - 1
    for number, (height, rows) in enumerate([(1500, None), (700, order)]):
        maps = {} if rows is None else {"*.0.weight": rows}
        start = deltadeck.WarmStart(tmp_path / "old", rows=maps)
        ranks = on_ranks(3, period, partial(build, height), tmp_path / str(number), start, 1)
        assert_taken_over(ranks[0][2], ranks[0][1], saved, rows)


def halved():
    job = jobs.dtensor()
    job.state["model"].bfloat16()
    optimizer = torch.optim.SGD(job.state["model"].parameters(), lr=0.01, momentum=0.9)
    return jobs.Job(job.state | {"optimizer": optimizer}, None)


def test_dtensors_cut_by_rows_or_columns_are_cast(on_ranks, tmp_path):
    saved = on_ranks(2, resume, jobs.dtensor, tmp_path / "old", 3)[0][-1]
    start = deltadeck.WarmStart(tmp_path / "old", cast=True)
    restored = on_ranks(3, period, halved, tmp_path / "new", start, 0)[0][2]
    assert_same(restored, {name: tensor.bfloat16() for name, tensor in saved.items()})
