"""What a resource accepts, what it tells running pods, and what it says of them."""

import base64
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from e2e import manifests
from e2e.cluster.commands import CommandError, wait_for
from e2e.cluster.tools import REPOSITORY
from e2e.manifests import NAME, checkpoint, manifest
from e2e.minio import Minio
from e2e.runs import finish, first_step, last_step

S3 = {"uri": "s3://bucket/run"}
BAD_SPECS = [
    ({"storage": {}}, "set one of uri"),
    ({"storage": S3 | {"claimName": "store"}}, "set one of uri"),
    ({"storage": {"uri": "/mnt/run"}}, 'write "s3://bucket/prefix"'),
    ({"storage": S3 | {"endpoint": "minio:9000"}}, "write a URL"),
    ({"storage": S3 | {"path": "run"}}, "path goes with claimName"),
    ({"storage": {"claimName": "store", "region": "x"}}, "go with uri"),
    ({"storage": {"claimName": "store", "path": "a/../../b"}}, "a folder inside the volume"),
    ({"every": "soon"}, 'a duration with a unit, as "30s"'),
    ({"every": 0}, "write a number of steps"),
    ({"every": "0s"}, "write a number of steps"),
    ({"initFrom": "runs/a"}, "storage has no claimName"),
    ({"recovery": {"stallTimeout": "600"}}, "write a duration with a unit"),
    ({"sidecar": {"arena": "lots"}}, 'write a size, as "512Mi"'),
    ({"sidecar": {"arena": "8Mi"}}, "at least 32Mi"),
    ({"serving": {"replicas": 2}}, "tokenSecret"),
    ({"retention": {"keepLast": 0}}, "greater than or equal to 1"),
    ({"storage": {"uri": "az://container/run"}}, "needs account"),
    ({"storage": {"uri": "gs://bucket/run", "s3": {"checksum": "md5"}}}, "go with uri"),
    ({"storage": S3 | {"s3": {"encryption": "AES256", "kmsKeyId": "key"}}}, "goes with"),
    ({"retention": {"keepBest": 3}}, "keepBest and by go together"),
    ({"merge": {"mounts": [{"mountPath": "/usr/lib", "secret": "x"}]}}, "does not use"),
    ({"merge": {"mounts": [{"mountPath": "/x/../usr", "secret": "x"}]}}, "does not use"),
    ({"merge": {"mounts": [{"mountPath": "/keys"}]}}, "set one of secret"),
    ({"serving": {"tokenSecret": "x", "step": "-1"}}, "a step's number, or a tag"),
    ({"sidecar": {"image": "mine"}}, 'unknown field "image"'),
]


def test_a_bad_resource_is_refused_with_what_to_write(space):
    for spec, advice in BAD_SPECS:
        with pytest.raises(CommandError, match=re.escape(advice)):
            space.apply(checkpoint(**{"storage": S3} | spec))
    with pytest.raises(CommandError, match="at most 63 characters"):
        space.apply(checkpoint(S3, name="x" * 64))

    for good in ({"uri": "gs://bucket/run"}, {"uri": "az://container/run", "account": "team"}):
        space.apply(checkpoint(good, initFrom=good["uri"] + "0"), dry_run=True)
    assert space.apply(checkpoint(S3))["spec"]["recovery"]["maxRestarts"] == 100
    space.kubectl("wait", "--for=condition=Ready", f"deltacheckpoint/{NAME}")
    with pytest.raises(CommandError, match="storage is immutable"):
        space.change(storage={"uri": "s3://bucket/other"})
    assert "has not stepped" in space.kubectl("explain", "deltacheckpoint.spec.recovery")


def test_a_job_may_come_first_and_a_second_workload_is_refused(space, storage):
    with pytest.raises(CommandError, match='DeltaCheckpoint "run" does not exist'):
        space.apply(manifests.pod(manifests.idle()))
    space.apply(manifests.job(manifests.idle()))
    refusals = "--field-selector=reason=FailedCreate"
    wait_for("the Job's pod to be refused", lambda: space.get("events", refusals)["items"])

    space.apply(checkpoint(storage, recovery={"attachTimeout": "1s"}))
    space.wait_trainers()
    with pytest.raises(CommandError, match="is in use by Job run"):
        space.apply(manifests.pod(manifests.idle()))

    wait_for(
        "an event", lambda: any("Checkpointer" in e["message"] for e in space.events("NoTrainer"))
    )
    assert space.wait_condition("Protected", "NoTrainer")["status"] == "False"


@pytest.mark.full
def test_every_suspend_and_save_reach_a_running_pod(space, minio, storage):
    space.apply(checkpoint(storage, every="1h"), manifests.job(manifests.pod_spec()))
    (pod,) = space.wait_trainers()
    space.wait_log(pod, "trained step 20 ")

    space.change(every=5)
    space.wait_checkpoint(space.wait_checkpoint(20))

    space.change(suspend=True)
    space.wait_condition("Protected", "Suspended")
    wait_for(
        "checkpoints to stop", lambda: last_step(space.log(pod)) > space.status()["lastStep"] + 100
    )
    paused = space.status()["lastStep"]

    space.kubectl("annotate", "deltacheckpoint", NAME, "deltadeck.io/save=before-the-upgrade")
    saved = space.wait_checkpoint(paused)
    space.wait_log(pod, f"trained step {saved + 40} ")
    assert [entry["step"] for entry in minio.listing(storage)][-2:] == [paused, saved]

    space.change(suspend=False)
    space.wait_checkpoint(saved)
    assert space.status()["restarts"] == 0


@pytest.mark.full
def test_a_hung_trainer_shows_in_the_status_and_every_charted_metric_exists(
    space, release, storage
):
    space.apply(checkpoint(storage), manifests.job(manifests.pod_spec()))
    (pod,) = space.wait_trainers()
    space.wait_condition("Protected", "Checkpointing")
    space.signal(pod, "SIGSTOP")

    assert space.wait_condition("Protected", "Overdue")["status"] == "False"
    assert wait_for("an event", lambda: space.events("Overdue"))[0]["type"] == "Warning"
    scraped = space.fetch(pod, 9731, "/metrics") + release.space.fetch(
        release.leader(), 8080, "/metrics"
    )
    samples = [s for family in text_string_to_metric_families(scraped) for s in family.samples]
    charted = "".join(
        path.read_text() for path in (REPOSITORY / "charts/deltadeck/files").iterdir()
    )
    assert set(re.findall(r"deltadeck_\w+", charted)) <= {sample.name for sample in samples}
    ours = {s.name: s.value for s in samples if s.labels.get("namespace") == space.name}
    assert ours["deltadeck_resource_checkpoint_age_seconds"] > 30

    space.signal(pod, "SIGCONT")
    space.wait_condition("Protected", "Checkpointing")


@pytest.mark.full
def test_a_store_with_a_private_ca_works_and_its_outage_is_reported(space, tmp_path):
    private = Minio(space, tmp_path)
    storage = private.storage(space) | {"caConfigMap": "private-ca"}
    account = manifest("v1", "ServiceAccount", "trainer")
    spec = manifests.pod_spec() | {"serviceAccountName": "trainer"}
    space.apply(checkpoint(storage), account, manifests.job(spec))
    pods = space.wait_trainers()
    space.wait_checkpoint()

    moved = "from pathlib import Path; Path('/tmp/data/{}').rename('/tmp/data/{}')"
    server = space.get("pod", "minio")
    space.execute(server, "python", "-c", moved.format("checkpoints", ".away"))
    assert space.wait_condition("Protected", "CheckpointsFailing")["status"] == "False"
    assert wait_for("an event", lambda: space.events("CheckpointsFailing"))[0]["type"] == "Warning"
    during = last_step(space.log(pods[0]))
    space.wait_log(pods[0], f"trained step {during + 20} ")

    # A write that was in flight at the first move may have made the folder again.
    stray = (
        "cd /tmp/data; if [ -d checkpoints ]; then cp -a checkpoints/. .away; rm -r checkpoints; fi"
    )
    space.execute(server, "sh", "-c", stray)
    space.execute(server, "python", "-c", moved.format(".away", "checkpoints"))
    space.wait_checkpoint(during)
    space.wait_condition("Protected", "Checkpointing")
    finish(space, pods)
    wait_for("the last merge", lambda: not space.status()["merge"]["owed"])
    assert space.merge_jobs()[0]["spec"]["template"]["spec"]["serviceAccountName"] == "trainer"


@pytest.mark.full
def test_a_finished_job_that_is_applied_again_carries_on_from_its_last_step(space, storage):
    job = manifests.job(manifests.pod_spec())
    space.apply(checkpoint(storage), job)
    first = space.wait_trainers()
    steps = int(finish(space, first)[0][1])
    space.wait_job()
    space.kubectl("delete", "job", NAME, "--cascade=foreground")

    space.apply(job)
    (second,) = space.wait_trainers(after=first)
    assert first_step(space, second)[0] == steps + 1
    space.wait_condition("Protected", "Checkpointing")
    assert space.status()["restarts"] == 0

    key = base64.b64decode(space.get("secret", "s3-keys")["data"]["AWS_SECRET_ACCESS_KEY"])
    assert key.decode() not in space.kubectl("get", "deltacheckpoints,pods,jobs,events", "-o=json")
