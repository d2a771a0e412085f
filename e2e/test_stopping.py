"""A stopping pod saves its step, however its trainer was started, and the status never lies."""

import json

import pytest

from e2e import manifests
from e2e.cluster.commands import wait_for
from e2e.manifests import NAME, checkpoint
from e2e.runs import Run, assert_finishes_as_if_unbroken, finish
from e2e.space import name_of

pytestmark = pytest.mark.full

TORCHRUN = "python -m torch.distributed.run --nproc-per-node=1 --master-addr=127.0.0.1"


def test_no_step_is_lost_behind_a_shell_and_torchrun_or_in_start_up(
    space, minio, storage, measured
):
    # This shell is worse than one that drops the signal: it ends the container at once.
    script = f"trap 'exit 143' TERM; {TORCHRUN} /e2e/trainer.py & wait $!"
    spec = manifests.pod_spec("sh", "-c", script)
    run = Run(space, measured, 1, checkpoint(storage), manifests.job(spec))
    run.survive_eviction(run.pods[0])
    steps = assert_finishes_as_if_unbroken(space, minio, run.pods)
    space.wait_job()
    space.kubectl("delete", "job", NAME, "--cascade=foreground")

    # The first process drops a SIGTERM that comes before it has a handler.
    wait = "until [ -e /deltadeck/staging/stopping ]; do sleep 0.2; done"
    late = manifests.pod_spec("sh", "-c", f"{wait}; sleep 1; exec python /e2e/trainer.py")
    space.apply(manifests.pod(late))
    space.wait_trainers()
    space.kubectl("delete", "pod", NAME, "--timeout=90s")  # Its grace period is 120 s.
    assert minio.listing(storage)[-1]["step"] <= steps + 1
    assert not space.events("StepsLost")


def test_a_helper_that_comes_first_and_fails_neither_takes_the_store_nor_hides(space, storage):
    spec = manifests.pod_spec()
    (trainer,) = spec["containers"]
    script = "until [ -e /shared/fail ]; do sleep 0.2; done; exit 1"
    trainer["volumeMounts"].append({"name": "shared", "mountPath": "/shared"})
    spec["containers"].insert(0, trainer | {"name": "helper", "command": ["sh", "-c", script]})
    spec["volumes"].append({"name": "shared", "emptyDir": {}})
    space.apply(checkpoint(storage, recovery={"maxRestarts": 0}), manifests.job(spec))
    pods = space.wait_trainers()
    space.wait_checkpoint()

    space.execute(pods[0], "touch", "/shared/fail")
    space.wait_job(condition="Failed")
    assert "container helper" in space.wait_condition("Stalled", "RestartsExhausted")["message"]
    space.wait_event("Stopped", "which is saved")
    assert space.wait_condition("Protected", "NoPods")["status"] == "False"


def test_a_second_trial_is_refused_the_first_ones_store(space, storage):
    sweep = {"completionMode": "Indexed", "completions": 2, "parallelism": 1}
    space.apply(checkpoint(storage), manifests.job(manifests.pod_spec(), **sweep))
    first = space.wait_trainers()
    finish(space, first)

    space.wait_job(condition="Failed")
    assert "cannot share a store" in space.wait_condition("Stalled", "CannotRestart")["message"]
    (second,) = (pod for pod in space.pods() if name_of(pod).startswith(f"{NAME}-1-"))
    assert "trained step" not in space.log(second)


def test_a_rank_that_fails_after_its_peer_has_succeeded_fails_the_job(space, storage):
    script = '[ "$JOB_COMPLETION_INDEX" = 0 ] || exec sleep 3600; sleep 3'
    size = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    job = manifests.job(manifests.pod_spec("sh", "-c", script), **size)
    space.apply(checkpoint(storage), job)
    wait_for("rank 0 to succeed", lambda: "finishedOwner" in json.dumps(space.status()))
    space.signal(*space.wait_trainers(), "SIGKILL")

    space.wait_job(condition="Failed")
    assert "peers had succeeded" in space.wait_condition("Stalled", "CannotRestart")["message"]


def test_a_store_that_is_down_at_start_up_does_not_fail_the_job(space, storage):
    storage["uri"] = "s3://no-such-bucket/run"
    resource = checkpoint(storage, recovery={"maxRestartsBeforeCheckpoint": 1})
    space.apply(resource, manifests.job(manifests.pod_spec()))
    wait_for("two restarts", lambda: space.status().get("restarts", 0) >= 2, 180)
    assert not space.events("RestartsExhausted")
    assert space.status()["recovery"]["storeFailures"] >= 2
