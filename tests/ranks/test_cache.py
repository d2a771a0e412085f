"""Ranks that share a machine share a folder for their copies."""

import shutil
from pathlib import Path

import pytest

import deltadeck
from tests.exact import assert_same
from tests.ranks import jobs, torchrec_jobs
from tests.ranks.jobs import whole

pytestmark = pytest.mark.xdist_group("ranks")


def live(build, uri, cache, steps):
    job = build()
    with deltadeck.Checkpointer(job.state, uri, every=2, cache=cache) as ckpt:
        ckpt.restore()
        restored = whole(job.state)
        for _ in range(steps):
            job.train()
            ckpt.step()
    return restored, whole(job.state)


@pytest.mark.parametrize("build", [jobs.ddp, torchrec_jobs.tables])
def test_ranks_restart_from_their_copies_and_reshard_past_them(on_ranks, tmp_path, build):
    uri, cache = str(tmp_path / "store"), tmp_path / "cache"
    first = on_ranks(2, live, build, uri, cache, 4)
    aside = shutil.copytree(uri, tmp_path / "aside")
    for path in Path(uri).glob("objects/*-r0*"):
        path.unlink()
    for (restored, _), (_, expected) in zip(
        on_ranks(2, live, build, uri, cache, 0), first, strict=True
    ):
        assert_same(restored, expected)

    shutil.copytree(aside, uri, dirs_exist_ok=True)
    ((restored, ended),) = on_ranks(1, live, build, uri, cache, 2)
    assert_same(restored, first[0][1])
    assert len(list(cache.iterdir())) == 1
    assert_same(on_ranks(2, live, build, uri, cache, 0)[0][0], ended)
