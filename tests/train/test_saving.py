"""When checkpoints happen, and what they cost."""

import logging
import os
import time
from pathlib import Path

import pytest
import torch

import deltadeck
from deltadeck.reports import Directives
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.capture.writer import Written
from deltadeck.train.schedule import Schedule, Stats
from tests.exact import assert_same, deep_copy
from tests.programs import eventually, listed, sidecars, steps
from tests.train.models import Holder, build, restored, train, train_step


def test_bytes_written_follow_the_changed_rows_even_after_a_restart(uri):
    table = torch.randn(100_000, 64)
    for rows in (0, 2000):
        with deltadeck.Checkpointer({"table": table}, uri) as ckpt:
            ckpt.restore()
            table[torch.randperm(len(table))[:rows]] += 1
            ckpt.step()
    # Beside the rows and their ids there is only the commit, which is mostly the generators.
    assert 0 < listed(uri)[-1]["bytes"] - 2000 * (256 + 4) < 15_000
    assert_same(deltadeck.load(uri), {"table": table})


def test_a_duration_checkpoints_once_it_has_passed(folder_uri):
    with deltadeck.Checkpointer(build(), folder_uri, every="1h") as ckpt:
        ckpt.step()
        assert ckpt.stats.checkpoints == 0
    with deltadeck.Checkpointer(build(), folder_uri, every="50ms") as ckpt:
        ckpt.restore()
        time.sleep(0.06)
        ckpt.step()
        assert ckpt.stats.checkpoints == 1


def test_the_default_interval_stretches_and_names_the_cause(caplog):
    schedule = Schedule(None, Directives(), Stats())
    for _ in range(2):
        schedule.charge(3.0)
        schedule.record(Written(10, 10, 0, {"model.users.weight": (10, 10)}), periodic=True)
    assert schedule.expected_seconds == pytest.approx(100)
    (warning,) = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert "100% of model.users.weight" in warning


def test_an_optimizer_step_before_a_break_or_a_save_counts_once(folder_uri):
    state = build()
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        train_step(state)
        ckpt.save()
        ckpt.step()
        train_step(state)
    assert [(c["step"], c["kept"]) for c in listed(folder_uri)] == [(1, True), (2, False)]
    assert_same(deltadeck.load(folder_uri), deep_copy(state))


def test_an_exception_saves_nothing_new_and_leaves_no_process(folder_uri):
    state, before = build(), sidecars()
    with pytest.raises(KeyError), deltadeck.Checkpointer(state, folder_uri, every=2) as ckpt:
        for _ in range(3):
            train_step(state)
            ckpt.step()
        raise KeyError
    assert steps(folder_uri) == [2]
    eventually(lambda: set(sidecars()) <= set(before))


def test_a_model_larger_than_the_arena_is_precopied_while_it_trains(folder_uri, monkeypatch):
    monkeypatch.setenv("DELTADECK_ARENA", "16Mi")
    table, step = torch.randn(150_000, 128), 0
    original = table[0].clone()
    with deltadeck.Checkpointer({"table": table}, folder_uri, every=1) as ckpt:
        while not ckpt.stats.checkpoints:
            table[torch.randint(1, len(table), (5,))] += 1
            table[0] = original + step % 2  # A write that is undone again.
            ckpt.step()
            step += 1
            time.sleep(0.002)
        ckpt.wait()
        assert steps(folder_uri) == [step] and step > 4
        assert_same(deltadeck.load(folder_uri), {"table": table})


def test_a_precopy_that_cannot_converge_blocks_and_streams(folder_uri, monkeypatch):
    monkeypatch.setenv("DELTADECK_ARENA", "16Mi")
    table = torch.zeros(50_000, 128)
    with deltadeck.Checkpointer({"table": table}, folder_uri, every=1) as ckpt:
        while ckpt.stats.checkpoints < 2:
            table += 1
            ckpt.step()
    for step in steps(folder_uri):
        assert (deltadeck.load(folder_uri, step)["table"] == step).all()


def test_a_rollback_forks_the_lineage_and_can_be_undone(uri):
    state = build()
    first = train(state, uri, 4, every=1)
    with deltadeck.Checkpointer(state, uri, every=1) as ckpt:
        assert ckpt.restore(2) == 2
        assert steps(uri) == [1, 2, 3, 4]
        state["model"][0].weight.data[5] = 7
        ckpt.step()
    assert steps(uri) == [1, 2, 3]
    assert_same(deltadeck.load(uri), deep_copy(state))
    assert_same(restored(build(), uri, 4), first[4])


def test_a_trainer_can_roll_itself_back_in_mid_run(folder_uri):
    state = build()
    with deltadeck.Checkpointer(state, folder_uri, every=1) as ckpt:
        copies = []
        for _ in range(3):
            train_step(state)
            ckpt.step()
            copies.append(deep_copy(state))
        assert ckpt.restore(1) == 1
        train_step(state)
        ckpt.step()
    assert steps(folder_uri) == [1, 2]
    assert_same(deltadeck.load(folder_uri), copies[1])


def test_looking_at_a_live_run_does_not_take_it_over_but_stepping_does(uri):
    live = deltadeck.Checkpointer(build(), uri, every=1)
    live.step()
    live.wait()
    with deltadeck.Checkpointer(build(), uri) as notebook:
        assert notebook.restore() == 1
        live.step()
        live.wait()
        notebook.step()
        with pytest.raises(deltadeck.Superseded), live:
            live.step()


def test_init_from_applies_only_to_an_empty_store(tmp_path):
    source = train(build(), tmp_path / "source", 2)
    state = build(seed=1)
    with deltadeck.Checkpointer(state, tmp_path / "new", init_from=tmp_path / "source") as ckpt:
        assert ckpt.restore() == 2
        assert_same(deep_copy(state), source[2])
        ckpt.step()
    (tmp_path / "source").rename(tmp_path / "gone")
    assert list(train(build(), tmp_path / "new", 4, init_from=tmp_path / "source")) == [4]


def test_excluded_state_is_left_alone_and_saved_from_then_on(folder_uri):
    saved, state = train(build(), folder_uri, 2)[2], build(seed=1, optimizer=torch.optim.SGD)
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        assert ckpt.restore(exclude=["optimizer"]) == 2
        assert_same(deep_copy(state)["model"], saved["model"])
        ckpt.step()
    assert_same(deltadeck.load(folder_uri), deep_copy(state))


def test_a_forked_child_never_saves(folder_uri):
    with deltadeck.Checkpointer(build(), folder_uri) as ckpt:
        ckpt.step()
        if not (child := os.fork()):
            try:
                ckpt.close()
                ckpt.save()
            except deltadeck.DeltaDeckError:
                os._exit(7)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert steps(folder_uri) == []
    assert steps(folder_uri) == [1]


def test_a_notebook_that_tries_an_optimizer_step_does_not_take_over(folder_uri, caplog):
    state = build()
    with deltadeck.Checkpointer(build(), folder_uri, every=1) as live:
        live.step()
        live.wait()
        with deltadeck.Checkpointer(state, folder_uri) as notebook:
            notebook.restore()
            train_step(state)
            with notebook.evaluating():
                pass
        assert "ending at step 2, which is not saved; step 1 is stored" in caplog.text
        live.step()
    assert steps(folder_uri) == [1, 2]


def test_a_failed_restore_is_never_saved(tmp_path):
    source, uri, table = tmp_path / "source", tmp_path / "new", torch.ones(100_000, 2)
    with deltadeck.Checkpointer({"table": table}, source) as ckpt:
        ckpt.step()
    largest = max((source / "objects").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(bytes(largest.stat().st_size))
    with deltadeck.Checkpointer({"table": table}, uri, init_from=source) as ckpt:
        with pytest.raises(deltadeck.Damaged):
            ckpt.restore()
        for call in (ckpt.step, ckpt.save, lambda: ckpt.evaluating().__enter__()):
            with pytest.raises(deltadeck.StateError, match=r"the last restore\(\) failed"):
                call()
    assert steps(uri) == []


def test_a_periodic_checkpoint_that_fails_warns_and_is_made_good(pod, folder_uri, caplog):
    holder, table = Holder(0), torch.zeros(9)
    with deltadeck.Checkpointer({"holder": holder, "table": table}, every=1) as ckpt:
        for step, holder.value in enumerate((1, print, print, 4)):
            table[step] = 1
            ckpt.step()
            if step == 2:
                assert "holder.value" in eventually(lambda: pod.status()["lanes"][0]["error"])
        eventually(lambda: pod.status()["lanes"][0]["error"] is None)
    assert caplog.text.count("a checkpoint failed, so step 1 stays the last") == 1
    assert steps(folder_uri) == [1, 4]
    assert_same(deltadeck.load(folder_uri)["table"], table)


def test_a_failed_copy_into_the_arena_is_reported_and_tried_again(pod, folder_uri, monkeypatch):
    def gather(*arguments):
        def download():
            if broken:
                raise RuntimeError("CUDA error")

        return [*original(*arguments), download]

    original, broken, table = DirtyScanner.gather, True, torch.ones(9)
    monkeypatch.setattr(DirtyScanner, "gather", gather)
    with deltadeck.Checkpointer({"table": table}) as ckpt:
        with pytest.raises(deltadeck.StagingError, match="CUDA error"):
            ckpt.save()
        assert steps(folder_uri) == []
        broken = False
        table[0] = 2
        ckpt.step()
    assert_same(deltadeck.load(folder_uri), {"table": table})


def test_stats_count_all_that_was_written(pod, folder_uri):
    def size():
        folders = (Path(folder_uri, name) for name in ("objects", "catalog"))
        return sum(path.stat().st_size for folder in folders for path in folder.iterdir())

    holder = Holder({number: str(number) for number in range(50_000)})
    with deltadeck.Checkpointer({"holder": holder, "table": torch.ones(900, 9)}, every=1) as ckpt:
        ckpt.step()
        ckpt.wait()
        first = size()
        assert ckpt.stats.last_written_bytes == pytest.approx(first, abs=2000)
        holder.value[7] = "changed"
        ckpt.step()
    assert ckpt.stats.last_written_bytes == pytest.approx(size() - first, abs=2000)
    assert ckpt.stats.written_bytes == pytest.approx(size(), abs=2000)


def test_an_evaluation_checkpoints_only_an_unsaved_step_and_takes_no_step(pod, folder_uri):
    with deltadeck.Checkpointer(build(), every=2) as ckpt:
        for _ in range(3):
            ckpt.step()
            with ckpt.evaluating(), pytest.raises(deltadeck.ConfigError, match="between steps"):
                ckpt.step()
        assert ckpt.stats.checkpoints == 3
    assert steps(folder_uri) == [1, 2, 3]
