"""However a run ends, it saves its last step or says which step is stored."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import deltadeck
from tests.programs import sidecars, steps

pytestmark = pytest.mark.xdist_group("ranks")


def counting(uri, **options):
    counter = torch.zeros(())
    ckpt = deltadeck.Checkpointer({"counter": counter}, uri, **{"every": 5, **options})
    ckpt.restore()

    def train(count):
        for _ in range(count):
            counter.add_(1)
            ckpt.step()

    return ckpt, counter, train


def stored(uri):
    step = steps(uri)[-1]
    assert deltadeck.load(uri)["counter"] == step
    return step


def terminate_every_process():
    for process in (*psutil.Process().children(recursive=True), psutil.Process()):
        process.terminate()


def loads_with_workers(uri, method):
    loader = StatefulDataLoader(
        torch.arange(10_000), num_workers=1, multiprocessing_context=method, prefetch_factor=1
    )
    batches, total = iter(loader), torch.zeros((), dtype=torch.int64)
    next(batches)  # The workers are older than the Checkpointer.
    with deltadeck.Checkpointer({"total": total}, uri, every="1h") as ckpt:
        for step, _ in enumerate(batches):
            if step == 3:
                terminate_every_process()
                time.sleep(0.3)
                for _ in range(5):  # More than were fetched ahead.
                    next(batches)
            total += 1
            ckpt.step()


@pytest.mark.parametrize(("method", "count"), [("fork", 2), ("spawn", 1), ("forkserver", 1)])
def test_sigterm_to_every_process_saves_however_workers_were_started(
    outcomes, folder_uri, method, count
):
    for rank in outcomes(count, loads_with_workers, folder_uri, method):
        assert rank.code == 143, rank.log
        assert "SIGTERM: saving and exiting at the next step()" in rank.log
    [step] = steps(folder_uri)
    assert deltadeck.load(folder_uri)["total"] == step > 3


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        with subprocess.Popen(["sleep", "100"]) as helper:
            helper.terminate()
        yield helper.returncode
        time.sleep(1000)


def ends_a_stuck_worker():
    batches = iter(torch.utils.data.DataLoader(Endless(), num_workers=1))
    code, [worker] = next(batches).item(), batches._workers
    worker.terminate()
    worker.join()
    return code, worker.exitcode


def test_a_worker_still_obeys_its_parent_and_its_children_obey_it(on_ranks):
    assert on_ranks(1, ends_a_stuck_worker) == [(-signal.SIGTERM, 0)]


def two_checkpointers(root, signal_before, second_steps):
    (first, _, train_first), (second, _, train_second) = (counting(f"{root}/{n}") for n in "ab")
    with first, second:
        for step in range(1, 10_000):
            for name, train in (("first", train_first), ("second", train_second)):
                if (step, name, dist.get_rank()) == (8, signal_before, 0):
                    signal.raise_signal(signal.SIGTERM)
                if name == "first" or step <= second_steps:
                    train(1)


@pytest.mark.parametrize(("count", "before"), [(1, "first"), (1, "second"), (2, "second")])
def test_sigterm_waits_until_each_checkpointer_has_finished_the_round(
    outcomes, tmp_path, count, before
):
    for rank in outcomes(count, two_checkpointers, tmp_path, before, 10_000):
        assert rank.code == 143 and "is not saved" not in rank.log, rank.log
    assert stored(tmp_path / "a") == stored(tmp_path / "b") >= 8


def test_sigterm_says_what_is_stored_of_a_checkpointer_that_does_not_step(outcomes, tmp_path):
    [rank] = outcomes(1, two_checkpointers, tmp_path, "first", 7)
    assert rank.code == 143
    assert f"ending at step 7, which is not saved; step 5 is stored in {tmp_path}/b" in rank.log
    assert (stored(tmp_path / "a"), stored(tmp_path / "b")) == (9, 5)


def evaluates(uri, early):
    ckpt, _, train = counting(uri)
    with ckpt:
        train(7)
        if early and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        with ckpt.evaluating():
            if not early:
                signal.raise_signal(signal.SIGTERM)
            raise AssertionError("the signal had to wait")


@pytest.mark.parametrize("early", [False, True], ids=["inside", "just before"])
def test_sigterm_in_an_evaluation_exits_at_once_and_loses_nothing(outcomes, folder_uri, early):
    for rank in outcomes(2, evaluates, folder_uri, early):
        assert rank.code == 143 and "is not saved" not in rank.log, rank.log
    assert stored(folder_uri) == 7


def exit_on_signal(number, frame):
    del number, frame
    sys.exit(0)


def ends(uri, how):
    ckpt, counter, train = counting(uri, timeout="2s" if how == "alone" else "2m")
    with contextlib.nullcontext() if how == "no close" else ckpt:
        train(7)
        if how == "mid-step":
            counter.add_(0.5)
        elif how == "handler":
            signal.signal(signal.SIGUSR1, exit_on_signal)
            signal.raise_signal(signal.SIGUSR1)
        elif how == "Ctrl-C":
            raise KeyboardInterrupt
        elif dist.get_rank() == 1 and how == "alone":
            ckpt.wait()
            with contextlib.suppress(RuntimeError):
                dist.barrier()  # As in training's own all-reduce, which the other never joins.
            os._exit(0)
        elif dist.get_rank() == 1:
            sys.exit(ckpt.close())
        sys.exit(3 if how == "failure" else 0)


def test_exit_0_between_steps_saves_like_close(outcomes, folder_uri):
    for rank in outcomes(2, ends, folder_uri, "exit"):
        assert rank.code == 0 and "is not saved" not in rank.log, rank.log
    assert stored(folder_uri) == 7


@pytest.mark.parametrize("how", ["mid-step", "handler", "Ctrl-C", "failure", "no close", "alone"])
def test_an_end_that_may_not_save_says_which_step_is_stored(outcomes, folder_uri, how):
    rank, *_ = outcomes(2 if how == "alone" else 1, ends, folder_uri, how)
    assert rank.code == {"Ctrl-C": 1, "failure": 3}.get(how, 0), rank.log
    assert rank.log.count("ending at step 7, which is not saved;") == 1
    assert f"step 5 is stored in {folder_uri}" in rank.log
    assert stored(folder_uri) == 5


def saves_and_never_closes(uri, dropped):
    ckpt, _, train = counting(uri)
    train(2)
    [sidecar] = sidecars()
    sidecar.suspend()
    timer = threading.Timer(1, sidecar.resume)
    timer.daemon = True
    timer.start()
    ckpt.save()
    if not dropped:
        sys.kept_until_the_end = ckpt


@pytest.mark.parametrize("dropped", [False, True], ids=["still open", "collected"])
def test_what_is_staged_is_durable_before_a_process_ends_without_close(
    outcomes, folder_uri, dropped
):
    [rank] = outcomes(1, saves_and_never_closes, folder_uri, dropped)
    assert rank.code == 0 and "is not saved" not in rank.log, rank.log
    assert stored(folder_uri) == 2
