import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import with_catalog
from deltadeck.train.termination import termination
from tests.exact import assert_same
from tests.frameworks.fit import EXAMPLES, Crash, Stream, TwoOptimizers, Watching, at_rate, fit
from tests.minio import free_port
from tests.programs import steps

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("lightning")]


def crash_after(batches):
    def interrupt(module):
        if module.batches == batches and module.training:
            raise Crash

    return interrupt


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 4, "precision": "bf16-mixed", "val_check_interval": 2},
        {"loader": partial(StatefulDataLoader, Stream(), 8)},
        {"kind": Watching},
    ],
    ids=["shuffled", "accumulating", "stream", "training metrics"],
)
def test_a_fit_that_crashes_within_and_between_epochs_ends_as_an_unbroken_one(pod, options):
    uri, (expected, total) = os.environ["DELTADECK_URI"], fit(None, **options)
    for seed, batches in enumerate((4, 2, 5)):  # An epoch has six.
        with pytest.raises(Crash):
            fit(uri, crash_after(batches), seed=seed, **options)
    result, batches = fit(uri, seed=9, **options)
    assert_same(result, expected)
    assert batches <= total - 10
    assert steps(uri)[-1] == expected[1][1]


def terminate_in_validation(module):
    if not module.training and module.batches:
        signal.raise_signal(signal.SIGTERM)
        raise AssertionError("the signal had to wait")


@pytest.mark.parametrize(
    "options",
    [
        {"kind": Watching, "max_epochs": 2},
        {"accumulate_grad_batches": 2, "val_check_interval": 3, "max_epochs": 2},
        {"loader": partial(StatefulDataLoader, Stream(), 8), "max_epochs": 2},
        {"val_check_interval": 2, "max_steps": 4},
    ],
    ids=["shuffled", "accumulating", "stream", "max_steps"],
)
def test_sigterm_in_each_validation_exits_at_once_and_loses_no_batch(pod, folder_uri, options):
    expected, _ = fit(None, **options)
    for seed in range(9):
        try:
            result, batches = fit(
                folder_uri, terminate_in_validation, seed=seed, every=99, **options
            )
            break
        except SystemExit as stop:
            assert stop.code == 143
            termination.reset()  # As a new process would find it.
    assert seed > 1 and batches == 0
    assert_same(result, expected)


def test_a_finished_fit_trains_no_more_and_a_longer_one_goes_on_from_it(pod, folder_uri):
    fit(folder_uri, max_steps=4, every=100)
    ended, _ = fit(folder_uri, seed=1, max_epochs=2, every=100)
    again, batches = fit(folder_uri, seed=2, max_epochs=2)
    assert batches == 0
    assert_same(again, ended)
    assert_same(fit(folder_uri, seed=3, every=100), (fit(None)[0], 6))
    assert steps(folder_uri) == [4, 6, 12, 18]


def test_a_fit_stopped_amid_accumulation_keeps_its_gradients(pod, folder_uri):
    def stop(module):
        module.trainer.should_stop |= module.batches == 3 and module.training

    options = {"accumulate_grad_batches": 3, "val_check_interval": 2}
    fit(folder_uri, stop, every=100, **options)
    assert_same(fit(folder_uri, seed=1, **options), (fit(None, **options)[0], 14))


def test_a_fit_with_two_manual_optimizers_resumes_exactly(pod, folder_uri):
    with pytest.raises(Crash):
        fit(folder_uri, crash_after(8), kind=TwoOptimizers)
    expected, total = fit(None, kind=TwoOptimizers)
    assert_same(fit(folder_uri, seed=1, kind=TwoOptimizers), (expected, total - 8))


def test_the_monitored_metric_is_saved_after_each_validation(pod, folder_uri):
    retention = deltadeck.Retention(keep_best=1, by="loss", mode="min")
    result, _ = fit(folder_uri, every=100, callback={"retention": retention})
    listed = with_catalog(open_store(folder_uri), lambda catalog: catalog.lineage())
    assert [(c.step, list(c.metrics)) for c in listed] == [(n, ["loss"]) for n in (6, 12, 18)]
    best = min(listed, key=lambda checkpoint: checkpoint.metrics["loss"])
    assert_same(deltadeck.load(folder_uri, "best"), deltadeck.load(folder_uri, best.step))
    assert_same(result, fit(None)[0])
    with pytest.raises(deltadeck.ConfigError, match=r"monitor is 'auc'.*\['loss'\]"):
        fit(folder_uri, max_epochs=4, callback={"monitor": "auc"})


def test_another_learning_rate_needs_options_and_then_rescales_the_schedule(pod, folder_uri):
    fit(folder_uri, kind=at_rate(0.01), max_epochs=1)
    with pytest.raises(deltadeck.StateError, match="options"):
        fit(folder_uri, kind=at_rate(0.04))
    (state, _), _ = fit(folder_uri, kind=at_rate(0.04), callback={"options": "program"})
    assert state[0]["param_groups"][0]["lr"] == 0.04 / 8


def test_ckpt_path_counts_only_while_the_store_is_empty(pod, folder_uri, tmp_path):
    def save(module):
        if module.batches == 6 and module.training:
            module.trainer.save_checkpoint(file)

    file = tmp_path / "start.ckpt"
    fit(None, save)
    expected, total = fit(None, seed=1, ckpt_path=file)
    with pytest.raises(Crash):
        fit(folder_uri, crash_after(4), seed=1, ckpt_path=file)
    assert_same(fit(folder_uri, seed=2, ckpt_path=file), (expected, total - 4))
    assert steps(folder_uri)[-1] == total


def test_a_fast_dev_run_leaves_the_store_alone(tmp_path):
    assert fit(tmp_path / "store", fast_dev_run=True)[1] == 1
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    ("kind", "way_out"), [(DataLoader, "StatefulDataLoader"), (StatefulDataLoader, "shuffle=True")]
)
def test_a_loader_that_cannot_resume_is_refused_before_training(pod, folder_uri, kind, way_out):
    loader = partial(kind, EXAMPLES, sampler=RandomSampler(EXAMPLES))
    with pytest.raises(deltadeck.StateError, match=way_out):
        fit(folder_uri, crash_after(0), loader=loader)


def test_sigterm_to_one_ddp_rank_saves_and_the_resumed_fit_is_exact(folder_uri, tmp_path):
    world = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.frameworks.fit", folder_uri, tmp_path / "out"],
            env={**os.environ, **world, "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        code, (expected, total), (result, batches) = torch.load(tmp_path / f"out-{rank}")
        assert code == 143
        assert 4 < total - batches < total
        assert_same(result, expected)
