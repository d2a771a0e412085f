"""What the operator does to a trainer through its sidecar, and what it learns afterwards."""

import json
import signal
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

import deltadeck
from deltadeck import settings
from deltadeck.staging.link import RESTART_EXIT_CODE
from tests.faults.processes import Pod, Process
from tests.programs import eventually, steps


@pytest.fixture
def make_pod(folder_uri, tmp_path):
    pods = []

    def make(uri=folder_uri, **variables):
        pods.append(Pod(uri, {settings.REPORT: str(tmp_path / "report"), **variables}))
        pods[-1].status()
        return pods[-1]

    yield make
    for pod in pods:
        pod.close()


def report(pod):
    """The termination message, once the sidecar has been told to end and has."""
    pod.sidecar.terminate()
    return json.loads(Path(pod.environment[settings.REPORT]).read_text())


def trains(pipe, then):
    if then == "ignoring SIGTERM":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    counter = torch.zeros(())
    with deltadeck.Checkpointer({"counter": counter}, every=5) as ckpt:
        for step in range(ckpt.restore(), 100_000):
            if step == 7:
                ckpt.wait()
                pipe.send(("trained", None))
                if then == "hanging":
                    threading.Event().wait()
                if then == "evaluating":
                    with ckpt.evaluating():
                        threading.Event().wait()
            time.sleep(0.01)
            counter += 1
            ckpt.step()


def start(pod, then):
    trainer = Process(trains, then, environment=pod.environment)
    assert trainer.receive()
    return trainer


@pytest.mark.parametrize("then", ["training", "ignoring SIGTERM", "evaluating"])
def test_a_stopping_pod_saves_with_no_signal_and_reports_the_step(make_pod, folder_uri, then):
    pod = make_pod()
    with closing(start(pod, then)) as trainer:
        if then == "evaluating":
            eventually(lambda: steps(folder_uri) == [5, 7])
            time.sleep(0.5)
            assert pod.status()["lanes"][0]["idle_seconds"] < 0.4
        (pod.folder / "stopping").touch()
        pod.page("/detached")
        step = steps(folder_uri)[-1]
        assert trainer.exit_code() == 143
    assert deltadeck.load(folder_uri)["counter"] == step >= 7
    found = report(pod)
    assert found["step"] == found["durable_step"] == step and found["durable_time"]


def test_a_trainer_that_starts_in_a_stopping_pod_exits_before_it_trains(make_pod, folder_uri):
    pod = make_pod()
    (pod.folder / "stopping").touch()
    time.sleep(0.5)
    with closing(Process(trains, "training", environment=pod.environment)) as trainer:
        assert trainer.exit_code() == 143
    assert steps(folder_uri) == []


def test_a_hung_trainer_exits_when_told_and_its_successor_is_left_alone(make_pod, folder_uri):
    pod = make_pod()
    with closing(start(pod, "hanging")) as trainer:
        pod.direct(exit_generation=pod.status()["lanes"][0]["generation"])
        assert trainer.exit_code() == RESTART_EXIT_CODE
    with closing(start(pod, "hanging")):
        assert [(lane["attached"], lane["generation"]) for lane in pod.status()["lanes"]] == [
            (True, 2)
        ]
    found = report(pod)
    assert (found["step"], found["durable_step"]) == (7, 5)


def enter(pod, monkeypatch):
    for name in (settings.URI, settings.STAGING):
        monkeypatch.setenv(name, pod.environment[name])


def test_a_second_pod_that_is_in_no_process_group_is_refused(make_pod, monkeypatch):
    pod = make_pod(**{settings.PEER: "trial-0"})
    enter(pod, monkeypatch)
    with pytest.raises(deltadeck.ConfigError, match="not in one process group with trial-0"):
        deltadeck.Checkpointer({"tensor": torch.zeros(1)})
    assert "trial-0" in pod.status()["refusal"] and "trial-0" in report(pod)["refusal"]


def test_a_store_that_only_the_sidecar_cannot_use_fails_at_start_up(make_pod, s3_uri, monkeypatch):
    pod = make_pod(s3_uri, AWS_SECRET_ACCESS_KEY="not-the-right-one")
    enter(pod, monkeypatch)
    with pytest.raises(deltadeck.StoreError, match="the secret key is wrong"):
        deltadeck.Checkpointer({"tensor": torch.zeros(1)})
    assert "the secret key is wrong" in pod.status()["probe_error"]


def test_a_pod_with_the_read_label_may_restore_but_not_train(folder_uri, tmp_path, monkeypatch):
    state = {"tensor": torch.ones(1)}
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.step()
    monkeypatch.setenv(settings.URI, folder_uri)
    monkeypatch.setenv(settings.READER, "1")
    with pytest.raises(deltadeck.ConfigError, match="pass read_only=True"):
        deltadeck.Checkpointer(state)
    assert deltadeck.Checkpointer(state, read_only=True).restore() == 1
    with deltadeck.Checkpointer(state, tmp_path / "other", init_from=folder_uri) as ckpt:
        assert ckpt.restore() == 1
