"""Pods and Jobs as quotas, clouds, meshes and upgrades need them."""

import base64

import pytest

from deltadeck.errors import ConfigError
from deltadeck_operator.admission.admit import admit_job, admit_pod, admit_reader
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Create
from deltadeck_operator.api.observed import Observed, Policies
from deltadeck_operator.api.pods import Pod, named
from deltadeck_operator.controller.trust import with_authority
from deltadeck_operator.specs.containers import Image
from deltadeck_operator.specs.sidecar import arena_of
from tests.operator.objects import (
    IMAGE,
    START,
    Story,
    admit,
    env,
    job_pod,
    new_pod,
    owner,
    resource,
    started,
)


def limit_range(**rule):
    return Policies(limit_ranges=[{"spec": {"limits": [{"type": "Container", **rule}]}}])


@pytest.mark.parametrize(
    ("policies", "cpu", "memory", "arena"),
    [
        (Policies(), ("100m", None), "768Mi", 256),
        (
            Policies(quotas=[{"spec": {"hard": {"limits.cpu": "64"}}}]),
            ("100m", "1000m"),
            "768Mi",
            256,
        ),
        (
            Policies(quotas=[{"spec": {"hard": {"limits.cpu": "2"}}}]),
            ("100m", "500m"),
            "768Mi",
            256,
        ),
        (limit_range(default={"cpu": "50m"}), ("100m", "1000m"), "768Mi", 256),
        (limit_range(max={"cpu": "80m", "memory": "384Mi"}), ("80m", "80m"), "384Mi", 128),
        (limit_range(maxLimitRequestRatio={"cpu": "3"}), ("334m", "1000m"), "768Mi", 256),
        (limit_range(min={"cpu": "2", "memory": "1Gi"}), ("2000m", None), "1024Mi", 256),
    ],
)
def test_the_sidecar_fits_its_namespace_with_nothing_set(policies, cpu, memory, arena):
    sidecar = Pod(admit(new_pod(), policies=policies)).sidecar
    requests, limits = sidecar["resources"]["requests"], sidecar["resources"]["limits"]
    assert (requests["cpu"], limits.get("cpu")) == cpu
    assert requests["memory"] == limits["memory"] == memory
    assert arena_of(sidecar) == arena * 2**20


def test_given_resources_win_and_an_arena_that_cannot_fit_is_refused():
    given = {"requests": {"memory": "1Gi"}, "limits": {"cpu": 2, "memory": "2Gi"}}
    assert Pod(admit(new_pod(), resource(sidecar={"resources": given}))).sidecar["resources"] == {
        "requests": {"cpu": "100m", "memory": "1024Mi"},
        "limits": {"cpu": "2000m", "memory": "2048Mi"},
    }
    with pytest.raises(ConfigError, match="too little for an arena of 4096Mi"):
        admit(new_pod(), resource(sidecar={"arena": "4Gi", "resources": given}))


def test_the_sidecar_takes_the_trainers_way_to_the_store_and_not_its_program():
    values = {
        "HOST": "proxy",
        "https_proxy": "http://$(HOST):3128",
        "AWS_WEB_IDENTITY_TOKEN_FILE": "/vault/token",
        "PYTHONPATH": "/code",
        "LEARNING_RATE": "1",
    }
    folders = {"vault": "/vault", "aws": "/home/me/.aws", "data": "/data", "site": "/usr/local/lib"}
    kinds = {"vault": "emptyDir", "aws": "secret", "data": "emptyDir", "site": "configMap"}
    trainer = {
        "name": "trainer",
        "env": [{"name": name, "value": value} for name, value in values.items()],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
    }
    volumes = [{"name": name, kind: {}} for name, kind in kinds.items()]
    sidecar = Pod(admit(new_pod(containers=[trainer], volumes=volumes))).sidecar
    assert sidecar["envFrom"] == trainer["envFrom"]
    assert [name for name in env(sidecar) if env(sidecar)[name] == values.get(name)] == list(
        values
    )[:3]
    assert env(sidecar)["PYTHONPATH"] == ""
    assert env(sidecar)["AWS_SHARED_CREDENTIALS_FILE"] == "/home/me/.aws/credentials"
    assert {m["name"] for m in sidecar["volumeMounts"] if m.get("readOnly")} == {"vault", "aws"}


@pytest.mark.parametrize(
    ("storage", "expected"),
    [
        (
            {"uri": "gs://b/r", "endpoint": "http://gcs", "credentialsSecret": "keys"},
            {"DELTADECK_GOOGLE_BASE_URL", "DELTADECK_GOOGLE_SERVICE_ACCOUNT_KEY"},
        ),
        ({"uri": "az://b/r", "account": "team"}, {"DELTADECK_AZURE_STORAGE_ACCOUNT_NAME"}),
        (
            {"uri": "s3://b/r", "s3": {"addressing": "virtual", "requesterPays": True}},
            {"DELTADECK_S3_ADDRESSING", "DELTADECK_S3_REQUESTER_PAYS"},
        ),
    ],
)
def test_each_store_gets_its_own_settings(storage, expected):
    pod = Pod(admit(new_pod(), resource(storage=storage, initFrom=storage["uri"] + "0")))
    assert env(pod.sidecar).keys() == expected | {"DELTADECK_URI", "DELTADECK_REPORT"}
    assert env(pod.trainer)["DELTADECK_URI"] + "0" == env(pod.trainer)["DELTADECK_INIT_FROM"]


def test_a_helper_that_is_listed_first_does_not_take_the_store_from_the_trainer():
    pod = new_pod(containers=[{"name": "helper"}, {"name": "model"}])
    admitted = admit_pod(Pod(pod), Observed(resource(), START), IMAGE, "token")
    assert all("DELTADECK_URI" in env(each) for each in admitted.body["spec"]["containers"])
    assert "set spec.container" in admitted.warnings[-1]
    pod["metadata"]["annotations"] = {"kubectl.kubernetes.io/default-container": "model"}
    assert admit(pod)["spec"]["containers"][0] == {"name": "helper"}


def test_a_gpu_claim_marks_the_trainer_and_sizes_the_arena():
    claims = {"name": "model", "resources": {"claims": [{"name": "gpu"}]}}
    pod = Pod(admit(new_pod(containers=[{"name": "helper"}, claims])))
    assert ([each["name"] for each in pod.trainers], arena_of(pod.sidecar)) == (["model"], 2**30)


@pytest.mark.parametrize("context", [{}, {"seccompProfile": {"type": "RuntimeDefault"}}])
def test_our_containers_have_a_seccomp_profile_only_if_the_trainer_has(context):
    story, a = started(job_pod("a", securityContext=context))
    story.hear(a, 11, {"merge_due": True})
    (merge,) = story.act(Create)[0].body["spec"]["template"]["spec"]["containers"]
    for container in (merge, Pod(a).sidecar):
        assert container["securityContext"].get("seccompProfile") == context.get("seccompProfile")


def test_stopping_goes_through_the_sidecar_and_torchrun_gets_the_grace_period():
    pod = Pod(admit(new_pod(terminationGracePeriodSeconds=45)))
    assert env(pod.trainer)["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "45"
    assert pod.trainer["lifecycle"]["preStop"]["httpGet"]["path"] == "/detached"
    assert "exec" in pod.sidecar["startupProbe"], "a mesh would send HTTP through its proxy"
    own = {"name": "trainer", "lifecycle": {"preStop": {"sleep": {"seconds": 1}}}}
    assert Pod(admit(new_pod(containers=[own]))).trainer["lifecycle"] == own["lifecycle"]


def test_pods_on_the_hosts_network_draw_their_ports():
    pods = [Pod(admit(new_pod(hostNetwork=True))) for _ in range(5)]
    assert len({pod.sidecar["ports"][0]["containerPort"] for pod in pods}) > 1


def test_only_the_first_pod_may_train_alone():
    def peer(pod):
        return named(Pod(pod).sidecar["env"], "DELTADECK_PEER").get("value")

    index = "batch.kubernetes.io/job-completion-index"
    trials = [admit(job_pod(number, labels={index: number})) for number in "01"]
    assert list(map(peer, trials)) == [None, "the pod of index 0"]

    story, a = started(job_pod("a"))
    story.exit(a, 1, ended=True)
    b = story.start(job_pod("b"))
    story.exit(b, 0, ended=True)
    assert (peer(b), peer(story.start(job_pod("c")))) == (None, "pod b")

    _, *roles = started(*(new_pod(name, owner("MPIJob", "kubeflow.org/v2")) for name in "ab"))
    assert not any(map(peer, roles))


def test_a_job_is_told_what_was_overridden_also_when_it_is_applied_again():
    first = admit_job({"spec": {"backoffLimit": 6, "template": new_pod()}})
    assert [warning.split()[0] for warning in first.warnings] == [
        "podReplacementPolicy",
        "backoffLimit",
    ]
    again = admit_job({"spec": first.body["spec"] | {"backoffLimit": 6}}, created=False)
    assert (again.body, len(again.warnings)) == (first.body, 1)
    own = admit_job({"spec": {"backoffLimit": 6, "template": new_pod()}}, created=False)
    assert own.body["spec"]["backoffLimit"] == 6, "its template cannot be marked any more"


def test_a_workload_keeps_its_image_until_its_trainers_changes():
    def trainer(name, image):
        return job_pod(name, containers=[{"name": "trainer", "image": image}])

    story, a = started(trainer("a", "mine:1"))
    story.image = Image("deltadeck:new")
    story.remove(a)
    b = story.start(trainer("b", "mine:1"))
    story.act()
    story.hear(b, 11, {"merge_due": True})
    (merge,) = story.act(Create)[0].body["spec"]["template"]["spec"]["containers"]
    assert Pod(b).sidecar["image"] == merge["image"] == IMAGE.name
    assert Pod(story.start(trainer("c", "mine:2"))).sidecar["image"] == "deltadeck:new"


def test_an_earlier_operators_pods_tell_the_image_before_any_status_does():
    story = Story()
    story.start(job_pod("a"))
    story.image = Image("deltadeck:new")
    assert Pod(story.start(job_pod("b"))).sidecar["image"] == IMAGE.name


def test_a_reader_gets_the_store_and_no_sidecar():
    pod = new_pod(labels={names.READ: "run"})
    with pytest.raises(ConfigError, match="has both"):
        admit_reader(Pod(pod), resource())
    del pod["metadata"]["labels"][names.CHECKPOINT]
    reader = Pod(admit_reader(Pod(pod), resource()).body)
    assert not reader.sidecar
    assert env(reader.spec["containers"][0]).keys() == {"DELTADECK_URI", "DELTADECK_READER"}


def test_a_replica_adds_its_authority_to_those_that_are_trusted():
    old, new = (f"-----BEGIN CERTIFICATE-----\n{x}\n-----END CERTIFICATE-----\n" for x in "ab")
    both = with_authority(with_authority({"webhooks": [{"clientConfig": {}}]}, old), new)
    assert base64.b64decode(both["webhooks"][0]["clientConfig"]["caBundle"]).decode() == old + new
    assert with_authority(both, old) is None
