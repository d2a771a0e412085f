"""Quotas, launchers and the everyday work of a team that has only kubectl."""

import json
import subprocess

import pytest

from e2e import manifests
from e2e.cluster.commands import CommandError, wait_for
from e2e.manifests import LABEL, NAME, checkpoint, manifest
from e2e.runs import RESUMED, Run, assert_finishes_as_if_unbroken, first_step
from e2e.space import container_status, name_of, uid_of

pytestmark = pytest.mark.full


def test_training_and_merges_fit_a_quota_and_take_their_keys_by_reference(space, minio, storage):
    keys = {"envFrom": [{"secretRef": {"name": storage.pop("credentialsSecret")}}]}
    rule = {"type": "Container", "max": {"memory": "700Mi"}, "maxLimitRequestRatio": {"cpu": "4"}}
    quota = {"limits.cpu": "4", "limits.memory": "4Gi", "pods": "1"}
    spec = manifests.pod_spec()
    spec["containers"][0] |= keys | {
        "resources": {"requests": {"cpu": "250m"}, "limits": {"cpu": "1", "memory": "600Mi"}}
    }
    space.apply(
        manifest("v1", "LimitRange", "range", spec={"limits": [rule]}),
        manifest("v1", "ResourceQuota", "quota", spec={"hard": quota}),
        checkpoint(storage, merge=keys),
        manifests.job(spec),
    )
    pods = space.wait_trainers()

    assert "has no pod" in space.wait_condition("Merged", "MergeBlocked")["message"]
    space.apply(manifest("v1", "ResourceQuota", "quota", spec={"hard": quota | {"pods": "3"}}))
    space.wait_condition("Merged", "Succeeded")
    assert_finishes_as_if_unbroken(space, minio, pods)


def test_two_pods_on_the_hosts_network_fit_one_node(space, cluster, storage):
    space.lift_pod_security()
    spec = manifests.idle() | {"hostNetwork": True} | manifests.on_node(cluster.node_name(1))
    pods = [manifests.pod(spec, name, LABEL | {"deltadeck.io/group": NAME}) for name in "ab"]
    space.apply(checkpoint(storage, recovery={"attachTimeout": "1s"}), *pods)
    space.wait_trainers(2)
    space.wait_condition("Protected", "NoTrainer")  # So the operator reaches the sidecars.


def test_a_jobsets_job_with_nothing_set_is_healed_past_its_default_limit(
    space, cluster, minio, storage, measured
):
    """JobSet's own controller does not run here. It would act only if the Job failed."""
    fields = manifests.on_node(cluster.node_name(2)) | {"restartPolicy": "OnFailure"}
    service, job = manifests.indexed_job(2, **fields)
    owner = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "name": NAME, "uid": "1"}
    job["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    labels = {"jobset.sigs.k8s.io/jobset-name": NAME, "jobset.sigs.k8s.io/job-index": "0"}
    job["spec"]["template"]["metadata"]["labels"] = LABEL | labels
    run = Run(space, measured, 2, checkpoint(storage), service, job)

    while sum(container_status(pod)["restartCount"] for pod in run.pods) < 6:
        run.survive("crash in a JobSet", lambda: space.signal(run.pods[1], "SIGKILL"))
    vanish = ["delete", "pod", name_of(run.pods[1]), "--force", "--grace-period=0"]
    run.survive("forced deletion in a JobSet", lambda: space.kubectl(*vanish))
    assert_finishes_as_if_unbroken(space, minio, run.pods)
    space.wait_job()


def test_a_rolling_update_keeps_its_new_pod(space, minio, storage):
    def deployment(version):
        spec = manifests.pod_spec(LINGER="3600", VERSION=version) | {"restartPolicy": "Always"}
        template = {"metadata": {"labels": LABEL}, "spec": spec}
        fields = {"selector": {"matchLabels": LABEL}, "template": template}
        return manifest("apps/v1", "Deployment", NAME, spec=fields)

    space.apply(checkpoint(storage), deployment("1"))
    old = space.wait_trainers()
    durable = space.wait_checkpoint()
    space.apply(deployment("2"))
    (new,) = space.wait_trainers(after=old)

    assert first_step(space, new)[0] > durable
    wait_for("the old pod to go", lambda: list(map(uid_of, space.pods())) == [uid_of(new)])
    assert_finishes_as_if_unbroken(space, minio, [new])
    assert (space.status()["restarts"], space.events("TrainerFailed")) == (0, [])


def test_applying_a_job_warns_of_each_override_and_shows_only_a_limit_in_force(
    space, cluster, storage
):
    def apply(limit):
        job = manifests.job(manifests.pod_spec("false"), backoffLimit=limit, suspend=limit > 0)
        command = [*cluster.client("kubectl"), f"--namespace={space.name}", "apply", "-f=-"]
        done = subprocess.run(
            list(map(str, command)), input=json.dumps(job), capture_output=True, text=True
        )
        return space.get("job", NAME)["spec"]["backoffLimit"], done.stderr

    space.apply(checkpoint(storage))
    for _ in range(2):
        limit, warnings = apply(6)
        assert limit == 10000
        assert "Warning: backoffLimit is 10000 in place of 6" in warnings
    assert apply(0) == (0, "")
    space.wait_job(condition="Failed")
    assert len(space.pods()) == 1


def test_a_reader_tags_a_checkpoint_and_an_annotation_rolls_back_to_it_once(
    space, minio, storage, measured
):
    reader = manifests.pod(manifests.idle(), "notebook", {"deltadeck.io/read": NAME})
    run = Run(space, measured, 1, checkpoint(storage), manifests.job(manifests.pod_spec()), reader)
    good = space.wait_checkpoint()
    wait_for(
        "the tag", lambda: [space.execute(reader, "deltadeck", "tag", storage["uri"], "good", good)]
    )
    assert "initContainers" not in space.get("pod", "notebook")["spec"]
    program = "import deltadeck, torch; deltadeck.Checkpointer({'table': torch.ones(1)})"
    with pytest.raises(CommandError, match="read_only=True"):
        space.execute(reader, "python", "-c", program)

    def tagged():
        return [found["step"] for found in space.status()["checkpoints"] if "tags" in found]

    assert wait_for("the status to show the tag", tagged) == [good]
    assert space.status()["storedBytes"] > space.status()["stateBytes"] / 2 > 0
    assert 0 < space.status()["stalledPercent"] < 100

    space.kubectl("annotate", "deltacheckpoint", NAME, "deltadeck.io/rollback=good")
    run.pods = space.wait_trainers(after=run.pods)
    assert int(space.wait_log(run.pods[0], RESUMED)[1]) == good
    space.wait_log(run.pods[0], f"trained step {good + 30} ")
    space.evict(run.pods[0])
    run.pods = space.wait_trainers(after=run.pods)
    assert first_step(space, run.pods[0])[0] > good + 30
    assert space.status()["restarts"] == 1
    assert_finishes_as_if_unbroken(space, minio, run.pods)
