"""Failures that users of other checkpointers have reported."""

import threading
from contextlib import closing

import pytest
import torch

import deltadeck
from deltadeck.train.capture.scanner import DirtyScanner
from tests.exact import assert_same, deep_copy
from tests.faults import proxy as faults
from tests.faults.crashes import Trainer
from tests.faults.namespaces import mount_private_tmpfs
from tests.faults.processes import PATIENCE, Pod, Process
from tests.faults.workload import LARGE, SMALL, History, Life, listed_steps, mark_of
from tests.programs import eventually


@pytest.mark.parametrize("rows", [SMALL, LARGE])
def test_a_tensor_changed_right_after_save_returns_is_saved_as_it_was(folder_uri, enter_pod, rows):
    enter_pod(folder_uri)
    with Life(folder_uri, History(rows), salt=1) as life:
        life.train(1)
        saved = deep_copy(life.state)
        life.ckpt.save()
        for tensor in life.state.values():
            tensor.fill_(-1)
        life.ckpt.wait()
        assert_same(deltadeck.load(folder_uri), saved)


def test_no_later_resume_picks_up_the_state_of_an_abandoned_life(folder_uri, enter_pod):
    history = History()
    enter_pod(folder_uri)
    for salt, step, steps in ((1, None, 8), (2, 2, 2), (3, None, 2), (4, None, 0), (5, None, 1)):
        with Life(folder_uri, history, salt, step) as life:
            life.train(steps)
            life.secure()
    assert listed_steps(folder_uri) == [2, 4, 6, 7]
    marks = [mark_of(deltadeck.load(folder_uri, step)) for step in (2, 4, 6, None)]
    assert marks == [(1, 2), (2, 4), (3, 6), (5, 7)]
    history.audit(folder_uri)


def test_an_interval_with_no_lookups_is_a_whole_checkpoint_of_no_rows(folder_uri, enter_pod):
    state = {"table": torch.nn.Embedding(5000, 16)}
    enter_pod(folder_uri)
    with deltadeck.Checkpointer(state, folder_uri, every=1) as ckpt:
        for _ in range(ckpt.restore(), 3):
            ckpt.step()
        assert ckpt.stats.last_written_bytes < ckpt.stats.state_bytes / 10
    assert listed_steps(folder_uri) == [1, 2, 3]
    assert_same(deltadeck.load(folder_uri), deep_copy(state))


def test_a_worker_restarted_in_mid_upload_resumes_from_that_upload(s3_uri, proxy):
    history, held, released = History(), threading.Event(), threading.Event()

    def hold_uploads(exchange):
        if exchange.command == "PUT" and "/objects/" in exchange.path:
            held.set()
            released.wait(PATIENCE)
        elif "/probe" in exchange.path and held.is_set():  # The next worker is starting.
            threading.Timer(0.3, released.set).start()
        faults.healthy(exchange)

    proxy.fault = hold_uploads
    with closing(Pod(s3_uri)) as pod:
        first = Trainer(s3_uri, history, pod.environment)
        first.order(4)
        assert held.wait(PATIENCE)
        eventually(lambda: pod.status()["lanes"][0]["step"] == 4)
        first.kill()
        second = Trainer(s3_uri, history, pod.environment)
        second.order(1)
        second.finish()
        second.kill()
    assert listed_steps(s3_uri) in ([2, 3], [2, 4, 5])  # Step 4 may not have been staged.
    history.audit(s3_uri)


def _train_beside_a_small_dev_shm(_, uri):
    if not mount_private_tmpfs("/dev/shm", 64 << 20):
        return None
    history = History(3 * LARGE)
    with Life(uri, history, salt=1, every=100) as life:
        life.train(1)
    history.audit(uri)
    return life.ckpt.stats.state_bytes


def test_a_64_mib_dev_shm_limits_nothing(folder_uri):
    size = Process(_train_beside_a_small_dev_shm, folder_uri).result()
    if size is None:
        pytest.skip("this kernel lets no ordinary process mount a file system of its own")
    assert size > 64 << 20


def test_ctrl_c_in_mid_capture_stores_nothing_torn_and_the_next_save_works(
    folder_uri, enter_pod, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    history = History()
    enter_pod(folder_uri)
    with Life(folder_uri, history, salt=1, timeout="20s") as life:
        life.train(3)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(DirtyScanner, "gather", interrupt)
            life.train(1)
        life.secure(keep=True)
        life.train(4)
        life.secure()
    history.audit(folder_uri)
