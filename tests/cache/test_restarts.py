"""A restart reads the node's copy, and whatever is wrong with that costs only time."""

import fcntl
import os
import shutil
import stat

import numpy as np
import pytest
import torch

import deltadeck
from tests.cache.conftest import ROWS
from tests.faults.workload import advance, new_state
from tests.programs import cli, eventually

SIZE = sum(tensor.nbytes for tensor in new_state(ROWS).values())


def test_a_restart_needs_no_data_object_of_the_store(job, uri):
    job.uri = uri
    job.live(3)
    assert job.live(3) == 0
    cli("merge", uri, "--bound", "1", "--grace", "0s", "--keep-last", "1")
    assert job.live(1) == 0
    assert job.live(read_only=True) == 0


def test_a_restore_from_the_store_fills_the_copy_and_a_reader_does_not(job):
    job.live(3, cache=None)
    assert job.live(read_only=True) == 1
    assert not job.cache.exists()
    assert job.live() == 1
    assert job.live(2) == 0
    assert job.live() == 0


@pytest.mark.parametrize("merged", [False, True])
def test_a_stale_copy_is_completed_from_the_store(job, merged):
    job.live(2)
    job.live(2, cache=None)
    if merged:
        cli("merge", job.uri, "--grace", "0s", "--keep-last", "1")
    assert 0 < job.live(1) < 0.1
    assert job.live() == 0


def test_a_copy_that_is_ahead_goes_back_and_follows_the_new_timeline(job):
    job.live(4)
    assert job.live(2, step=3) == 0
    job.live(1, step=1)
    assert job.live() == 0


def test_the_copy_of_an_abandoned_timeline_is_not_believed(job):
    job.live(4)
    job.live(4, step=2, cache=None)
    assert job.live() > 0.4
    assert job.live() == 0


def test_the_copy_of_an_earlier_store_in_the_same_place_is_not_believed(job):
    job.live(3)
    shutil.rmtree(job.uri)
    job.live(3, cache=None)
    assert job.live() > 0.4
    shutil.rmtree(job.uri)
    job.live(2)
    assert job.live() == 0


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: os.truncate(path, 100)])
@pytest.mark.parametrize("what", ["objects/*", "deltadeck-copy"])
def test_a_damaged_copy_is_mended_by_the_next_restore(job, harm, what):
    job.live(3)
    harm(min(job.cache.glob(f"*/{what}")))
    assert job.live() > 0.4
    assert job.live() == 0


def test_a_copy_that_is_emptied_in_mid_run_catches_up(job):
    def change(state, salt):
        advance(state, salt)
        if state["mark"][1] == 3:
            eventually(lambda: len(job.files()) == 2)
            shutil.rmtree(job.cache, ignore_errors=True)

    job.live(6, change=change)
    assert job.live() == 0


def test_folds_bound_a_long_runs_copy(job):
    job.live(70)
    assert job.used() < 1.5 * SIZE
    assert job.live(read_only=True) == job.live(step=69) == 0


@pytest.mark.parametrize("seed", range(3))
def test_folds_follow_blocks_that_are_rewritten_grow_and_shrink(job, seed):
    random, table = np.random.default_rng(seed), torch.zeros(40, 1 << 16)  # 16 rows to a block
    state = {"table": table, "bias": torch.zeros(3000)}

    def change(state, salt):
        rows = max(len(table) + random.integers(-6, 9), 20)
        table.data = torch.cat([table, torch.rand(8, 1 << 16)])[:rows].clone()
        table[random.integers(rows, size=3)] += 1
        table[16 * random.integers(6) :][:16] += 1
        state["bias"][random.integers(3000, size=20)] += 1

    for _ in range(2):
        job.live(9, state=state, change=change)
    assert job.live(state={name: torch.zeros_like(t) for name, t in state.items()}) == 0


def test_a_state_that_changes_whole_is_kept_at_most_twice(job):
    def change(state, salt):
        advance(state, salt)
        state["table"] += 1

    job.live(6, change=change)
    assert job.used() < 2.1 * SIZE
    assert job.live(step=5) == 0


def test_a_growing_table_stays_in_the_copy(job):
    state = new_state(ROWS)

    def change(state, salt):
        advance(state, salt)
        rows = len(state["table"])
        state["table"].data = torch.cat([state["table"], torch.full((500, 16), float(rows))])

    job.live(30, state=state, change=change)
    assert job.live(state={name: torch.zeros_like(t) for name, t in state.items()}) == 0


def test_a_small_cache_keeps_what_fits_and_says_so(job, monkeypatch, capfd):
    monkeypatch.setenv("DELTADECK_CACHE_SIZE", "4Mi")
    job.live(20)
    assert "so it keeps only 781" in capfd.readouterr().err
    assert job.used() <= 4 << 20
    assert 0.8 < job.live(1) < 0.95


def test_a_cache_that_cannot_be_written_stops_nothing(job, caplog):
    job.cache.write_text("a file")
    job.live(2)
    assert "cannot keep a copy" in caplog.text
    assert job.live(2) == 1


def test_a_hung_copy_holds_up_no_checkpoint(job, pod_with_cache):
    job.live(1)
    (record,) = eventually(lambda: list(job.cache.glob("*/deltadeck-copy")))
    with record.with_name("changing").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # The sidecar waits for this at its next commit.
        job.live(40, timeout="20s")
    assert max(job.copies) == deltadeck.Run(job.uri).checkpoints()[-1].step == 41
    job.live(1)
    assert job.live() < 0.05


def test_another_runs_copy_is_removed_unless_it_is_in_use(job, tmp_path):
    job.live(1)
    (first,) = job.cache.iterdir()
    with deltadeck.Checkpointer(new_state(), tmp_path / "other", cache=job.cache):
        assert not first.exists()
        assert job.live() == 1
        assert len(list(job.cache.iterdir())) == 2
    assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in first.rglob("*"))


def test_a_bucket_is_no_cache(folder_uri):
    with pytest.raises(deltadeck.ConfigError, match="own disk"):
        deltadeck.Checkpointer(new_state(), folder_uri, cache="s3://bucket/cache")


@pytest.fixture
def pod_with_cache(job, monkeypatch, request):
    job.cache.mkdir()
    monkeypatch.setenv("DELTADECK_CACHE", str(job.cache))
    return request.getfixturevalue("pod")


def test_a_pods_metrics_say_how_much_came_from_where(job, pod_with_cache):
    def metric(name):
        lines = pod_with_cache.get("/metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    job.live(1, cache=None)
    eventually(lambda: metric("deltadeck_cache_bytes") > SIZE and any(job.cache.glob("*/*-copy")))
    assert job.live(cache=None) == 0
    read = 'deltadeck_restored_bytes_total{device="cpu",rank="0",source="%s"}'
    eventually(lambda: metric(read % "cache") >= SIZE)
    assert metric(read % "store") == 0
