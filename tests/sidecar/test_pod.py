"""A trainer beside a sidecar that it did not start."""

import json
import signal

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import deltadeck
from tests.exact import assert_same, deep_copy
from tests.programs import eventually, steps
from tests.train.models import build, train, train_step


def test_status_and_metrics_follow_the_trainer(pod):
    train(build(), None, 2)
    with deltadeck.Checkpointer(build(), every=2) as ckpt:
        for _ in range(ckpt.restore(), 5):
            ckpt.step()
        ckpt.wait()
        eventually(lambda: pod.status()["last_step"] == 4)
        (lane,) = pod.status()["lanes"]
        families = text_string_to_metric_families(pod.get("/metrics"))
        metrics = {sample.name: sample.value for family in families for sample in family.samples}
    seen = {name: lane[name] for name in ("attached", "step", "restored_step", "durable_step")}
    assert seen == {"attached": True, "step": 5, "restored_step": 2, "durable_step": 4}
    assert (metrics["deltadeck_checkpoints_total"], metrics["deltadeck_restores_total"]) == (2, 1)
    assert metrics["deltadeck_chain_bytes"] >= metrics["deltadeck_model_bytes"] > 2000 * 64
    eventually(lambda: not pod.status()["lanes"][0]["attached"])


def test_a_restarted_sidecar_replays_what_was_handed_over(pod, folder_uri):
    state = build()
    with deltadeck.Checkpointer(state, every=1) as ckpt:
        ckpt.step()
        pod.kill()
        for _ in range(2):
            train_step(state)
            ckpt.step()
        pod.start()
    assert steps(folder_uri) == [1, 2, 3]
    assert_same(deltadeck.load(folder_uri), deep_copy(state))


def test_the_sidecar_drains_before_it_exits(pod, folder_uri):
    ckpt = deltadeck.Checkpointer({"table": torch.ones(50_000, 100)}, timeout="10s")
    pod.process.send_signal(signal.SIGSTOP)
    ckpt.save()
    del ckpt
    pod.process.terminate()
    pod.process.send_signal(signal.SIGCONT)
    assert pod.process.wait() == 0
    assert steps(folder_uri) == [0]


def test_the_resource_sets_the_interval_suspends_and_asks_for_a_save(pod, folder_uri):
    def direct(**directives):
        pod.directives.write_text(json.dumps(directives))
        link = ckpt._saver.lane.link
        eventually(lambda: link.directives.save_request == directives["save_request"])

    pod.directives.write_text('{"every": "3", "save_request": "old"}')
    with deltadeck.Checkpointer(build(), every=1) as ckpt:
        for step in range(1, 11):
            if step == 8:
                direct(every="1", suspend=True, save_request="new")
            ckpt.step()
    assert steps(folder_uri) == [3, 6, 8, 10]


def test_a_rollback_applies_once_for_each_workload(pod, monkeypatch):
    def restart(workload):
        monkeypatch.setenv("DELTADECK_WORKLOAD", workload)
        with deltadeck.Checkpointer(build()) as ckpt:
            step = ckpt.restore(2)
            ckpt.step()
        return step

    train(build(), None, 5, every=1)
    assert [restart(workload) for workload in "aaab"] == [2, 3, 4, 2]


def test_a_rollback_that_the_resource_asks_for_applies_once_for_each_name(pod):
    def restart():
        with deltadeck.Checkpointer(build()) as ckpt:
            step = ckpt.restore()
            ckpt.step()
        return step

    train(build(), None, 5, every=1)
    for name, expected in (("first", [2, 3]), ("second", [2])):
        pod.kill()  # A new sidecar has read the file before any trainer attaches.
        pod.directives.write_text(json.dumps({"rollback": [name, 2]}))
        pod.start()
        assert [restart() for _ in expected] == expected


def test_a_second_checkpointer_on_the_lane_is_refused(pod):
    with deltadeck.Checkpointer(build()), pytest.raises(deltadeck.StagingError, match="another"):
        deltadeck.Checkpointer(build())
