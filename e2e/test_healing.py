"""Each kind of failure ends with training running again, and the same bits at the end."""

import json
import time
from contextlib import suppress
from functools import partial

import pytest

from deltadeck.units import parse_size
from e2e import manifests
from e2e.cluster.commands import CommandError, wait_for
from e2e.manifests import NAME, checkpoint
from e2e.runs import SOURCES, Run, assert_finishes_as_if_unbroken, last_step
from e2e.space import container_status, name_of, runs, uid_of


@pytest.mark.full
def test_a_job_survives_every_failure_of_its_pod(space, minio, storage, measured):
    spec = manifests.pod_spec()
    spec["containers"][0]["resources"] = {"limits": {"memory": "600Mi"}}
    resource = checkpoint(storage, recovery={"stallTimeout": "8s"})
    run = Run(space, measured, 1, resource, manifests.job(spec))

    def exhaust_memory():
        # Each of these is smaller than the trainer, which the kernel therefore picks.
        hog = "import time; held = b'x' * 60_000_000; time.sleep(60)"
        with suppress(CommandError):  # The container dies under the command.
            script = 'for _ in $(seq 10); do python -c "$0" & done; wait'
            space.execute(run.pods[0], "sh", "-c", script, hog)

    run.survive("crash", lambda: space.signal(run.pods[0], "SIGKILL"))
    run.survive("out of memory", exhaust_memory)
    run.survive(
        "deletion", lambda: space.kubectl("delete", "pod", name_of(run.pods[0]), "--wait=false")
    )
    run.survive_eviction(run.pods[0])
    run.survive("hang, with stallTimeout 8s", lambda: space.signal(run.pods[0], "SIGSTOP"))
    for cause in ("exited with 137", "out of memory", "was deleted", "was evicted", "took no step"):
        assert cause in run.causes()
    assert_finishes_as_if_unbroken(space, minio, run.pods)
    space.wait_job()


@pytest.mark.full
def test_training_goes_on_when_the_sidecar_or_the_container_is_restarted(
    space, minio, storage, measured
):
    spec = manifests.pod_spec() | {"restartPolicy": "OnFailure"}
    run = Run(space, measured, 1, checkpoint(storage), manifests.job(spec))
    (pod,) = run.pods
    space.wait_checkpoint()

    space.signal(pod, "SIGKILL", "deltadeck")
    space.wait_checkpoint(last_step(space.log(pod)))
    (after,) = space.pods()
    assert container_status(after, "deltadeck")["restartCount"] == 1
    assert container_status(after)["restartCount"] == 0

    run.survive("crash, restarted in place", lambda: space.signal(pod, "SIGKILL"))
    assert uid_of(run.pods[0]) == uid_of(pod)
    assert_finishes_as_if_unbroken(space, minio, run.pods)


def test_a_group_survives_a_crash_an_eviction_and_a_suspend(space, minio, storage, measured):
    resource = checkpoint(storage, recovery={"maxRestarts": 2})
    run = Run(space, measured, 2, resource, *manifests.indexed_job(2))

    def preempt():
        space.suspend(True)
        wait_for("the pods to stop", lambda: not any(map(runs, space.pods())))
        space.suspend(False)

    run.survive("crash", lambda: space.signal(run.pods[1], "SIGKILL"))
    space.wait_event("StepsLost")
    run.survive_eviction(run.pods[1])
    run.survive_stop("suspend", preempt, counted=False)  # The budget is spent by now.
    steps = assert_finishes_as_if_unbroken(space, minio, run.pods)
    space.wait_job()
    space.wait_condition("Protected", "Completed")
    assert space.status()["lastStep"] == steps


@pytest.mark.full
def test_three_pods_restart_in_place_five_times_and_keep_two_when_one_is_deleted(
    space, cluster, minio, storage, measured
):
    fields = manifests.on_node(cluster.node_name(2)) | {"restartPolicy": "OnFailure"}
    resource = checkpoint(storage, cache={"size": "256Mi"})
    run = Run(space, measured, 3, resource, *manifests.indexed_job(3, **fields))
    pods = list(map(uid_of, run.pods))

    def kill(rank):
        space.signal(run.pods[rank], "SIGKILL")

    def read_their_copies():
        reads = (
            [parse_size(s, "") for s in space.wait_log(pod, SOURCES).groups()] for pod in run.pods
        )
        return [cached > stored for cached, stored in reads]

    for rank in (1, 0, 2, 1, 0):
        run.survive(f"crash of rank {rank}, in place", partial(kill, rank))
        assert list(map(uid_of, run.pods)) == pods
        assert read_their_copies() == [True, True, True]

    last = name_of(run.pods[2])
    run.survive_stop("deletion", lambda: space.kubectl("delete", "pod", last, "--wait=false"))
    assert [uid_of(pod) in pods for pod in run.pods] == [True, True, False]
    assert read_their_copies() == [True, True, False]
    assert_finishes_as_if_unbroken(space, minio, run.pods)
    space.wait_job()


@pytest.mark.full
def test_a_job_survives_the_loss_of_a_node(space, cluster, minio, storage, measured):
    resource = checkpoint(storage, recovery={"nodeLossTimeout": "1s"})
    run = Run(space, measured, 2, resource, *manifests.indexed_job(2))
    assert {pod["spec"]["nodeName"] for pod in run.pods} == set(map(cluster.node_name, (1, 2)))

    run.survive("lost node, with nodeLossTimeout 1s", lambda: cluster.power_off(2))
    assert {pod["spec"]["nodeName"] for pod in run.pods} == {cluster.node_name(1)}
    assert_finishes_as_if_unbroken(space, minio, run.pods)
    space.wait_job()


@pytest.mark.full
def test_a_stateful_sets_hung_peer_is_made_to_exit_or_else_replaced(
    space, cluster, minio, storage, measured
):
    objects = manifests.stateful_set(2)
    spec = objects[-1]["spec"]["template"]["spec"]
    spec |= manifests.on_node(cluster.node_name(2))
    # As under NCCL, a survivor does not notice the failure.
    spec["containers"][0]["env"] += manifests.variables({"HANG": "1"})
    run = Run(space, measured, 2, checkpoint(storage), *objects)
    pods = list(map(uid_of, run.pods))

    run.survive("crash, with a hung peer", lambda: space.signal(run.pods[0], "SIGKILL"))
    assert list(map(uid_of, run.pods)) == pods
    assert container_status(run.pods[1])["lastState"]["terminated"]["exitCode"] == 75

    def freeze_and_kill():
        space.signal(run.pods[1], "SIGSTOP")
        space.signal(run.pods[0], "SIGKILL")

    run.survive("crash, with a frozen peer", freeze_and_kill)
    assert [uid_of(pod) in pods for pod in run.pods] == [True, False]
    assert_finishes_as_if_unbroken(space, minio, run.pods)


@pytest.mark.full
def test_a_bare_pod_comes_back_unless_its_user_deletes_it(space, minio, storage, measured):
    run = Run(space, measured, 1, checkpoint(storage), manifests.pod(manifests.pod_spec()))
    run.survive("crash of a bare pod", lambda: space.signal(run.pods[0], "SIGKILL"))
    run.survive_eviction(run.pods[0])
    assert name_of(run.pods[0]) == NAME

    space.kubectl("delete", "pod", NAME)
    # The last merge starts only once the operator holds that training has ended.
    wait_for("the last merge", lambda: not space.status()["merge"]["owed"])
    assert space.pods() == space.get("podtemplates")["items"] == []

    space.apply(manifests.pod(manifests.pod_spec()))
    assert_finishes_as_if_unbroken(space, minio, space.wait_trainers())


@pytest.mark.full
@pytest.mark.parametrize("policy", ["Never", "OnFailure"])
def test_a_trainer_that_crashes_at_once_soon_fails_the_job_and_leaves_its_log(
    space, cluster, storage, measured, policy
):
    spec = manifests.pod_spec("sh", "-c", "echo no such data set; exit 3")
    spec |= manifests.on_node(cluster.node_name(1)) | {"restartPolicy": policy}
    started = time.time()
    space.apply(checkpoint(storage), manifests.job(spec))

    space.wait_job(condition="Failed")
    measured(f"a trainer that crashes at once, under {policy}: {time.time() - started:.0f} s")
    exhausted = space.wait_condition("Stalled", "RestartsExhausted")
    assert "maxRestartsBeforeCheckpoint" in exhausted["message"]
    assert space.status()["restarts"] == 3
    (pod,) = (pod for pod in space.pods() if "deletionTimestamp" not in pod["metadata"])
    assert "no such data set" in space.log(pod)
    assert "no such data set" not in json.dumps(space.status())


@pytest.mark.full
@pytest.mark.parametrize(
    ("api", "kind", "labels", "peer_is_stopped"),
    [
        ("kubeflow.org/v1", "PyTorchJob", {"training.kubeflow.org/job-name": NAME}, True),
        ("ray.io/v1", "RayCluster", {"ray.io/cluster": NAME}, False),
        ("batch.example/v1", "Job", {"jobset.sigs.k8s.io/jobset-name": NAME}, False),
        ("apps.example/v1", "StatefulSet", {"leaderworkerset.sigs.k8s.io/name": NAME}, False),
    ],
)
def test_peers_are_stopped_unless_the_launcher_does_it(
    space, storage, api, kind, labels, peer_is_stopped
):
    """On the shapes of these launchers' pods: their controllers do not run here."""
    owner = {"apiVersion": api, "kind": kind, "name": NAME, "uid": "1", "controller": True}
    pods = [manifests.pod(manifests.idle(), name, manifests.LABEL | labels) for name in "ab"]
    for pod in pods:
        pod["metadata"]["ownerReferences"] = [owner]
    space.apply(checkpoint(storage), *pods, manifests.pod(manifests.idle(), "bystander", {}))
    failing, peer = space.wait_trainers(2)

    space.signal(failing, "SIGKILL")
    wait_for("the failure to be acted on", lambda: space.events("TrainerFailed"))
    wait_for("the pod to end", lambda: space.get("pod", "a")["status"]["phase"] == "Failed")
    left = space.get("pods")["items"]
    undisturbed = {name_of(pod) for pod in left if "deletionTimestamp" not in pod["metadata"]}
    assert undisturbed == {"a", "bystander"} | (set() if peer_is_stopped else {name_of(peer)})
