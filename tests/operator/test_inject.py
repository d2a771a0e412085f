import pytest

from deltadeck.errors import ConfigError
from deltadeck_operator.admission.admit import admit_job
from deltadeck_operator.api import names
from deltadeck_operator.api.pods import Pod, named
from deltadeck_operator.specs.containers import Image
from tests.operator.objects import Story, admit, env, job_pod, new_pod, owner, resource


def gpus(name, count):
    return {"name": name, "resources": {"limits": {"nvidia.com/gpu": str(count)}}}


@pytest.mark.parametrize(
    "storage", [{"claimName": "store"}, {"uri": "s3://b/r", "credentialsSecret": "keys"}]
)
def test_injecting_twice_changes_nothing_more(storage):
    target = resource(storage=storage, initFrom="s3://b/old")
    image = Image("deltadeck:test", pull_secrets=("registry",))
    trainer = {"name": "trainer", "envFrom": [{"secretRef": {"name": "keys"}}]}
    once = admit(new_pod(hostNetwork=True, containers=[trainer]), target, image=image)
    assert admit(once, target, image=image) == once


def test_the_pods_own_parts_stay_and_its_init_containers_run_first():
    trainer = {"name": "trainer", "env": [{"name": "AWS_ACCESS_KEY_ID", "value": "theirs"}]}
    own = {"initContainers": [{"name": "fetch"}], "volumes": [{"name": "data"}]}
    storage = {"uri": "s3://b/r", "credentialsSecret": "keys"}
    spec = admit(new_pod(containers=[trainer], **own), resource(storage=storage))["spec"]
    assert [container["name"] for container in spec["initContainers"]] == ["fetch", "deltadeck"]
    assert spec["volumes"][0] == {"name": "data"}
    variables = env(spec["containers"][0])
    assert variables["AWS_ACCESS_KEY_ID"] == "theirs"
    assert variables["DELTADECK_S3_ACCESS_KEY_ID"]["secretKeyRef"]["name"] == "keys"


def test_without_a_secret_no_keys_hide_the_pods_own_identity():
    assert env(Pod(admit(new_pod())).sidecar).keys() == {"DELTADECK_URI", "DELTADECK_REPORT"}


@pytest.mark.parametrize(
    ("pod_context", "trainer_context", "user", "non_root"),
    [
        ({}, {}, None, True),
        ({"runAsUser": 7}, {}, 7, True),
        ({"runAsUser": 7}, {"runAsUser": 0}, 0, False),
    ],
)
def test_the_sidecar_runs_as_the_trainers_user(pod_context, trainer_context, user, non_root):
    trainer = {"name": "trainer", "securityContext": trainer_context}
    pod = Pod(admit(new_pod(containers=[trainer], securityContext=pod_context)))
    context = pod.sidecar["securityContext"]
    assert (context.get("runAsUser"), context["runAsNonRoot"]) == (user, non_root)
    assert pod.spec["securityContext"] == pod_context


@pytest.mark.parametrize(
    ("count", "arena", "mebibytes"), [(0, None, 256), (8, None, 8192), (8, "1Gi", 1024)]
)
def test_the_arena_follows_the_gpus_and_the_sidecar_takes_none(count, arena, mebibytes):
    pod = Pod(
        admit(new_pod(containers=[gpus("trainer", count)]), resource(sidecar={"arena": arena}))
    )
    assert str(mebibytes * 2**20) in pod.sidecar["command"]
    assert pod.sidecar["resources"]["limits"] == {"memory": f"{mebibytes + 512}Mi"}


def test_a_guaranteed_pod_stays_guaranteed():
    amounts = {
        "limits": {"cpu": "2", "memory": "1Gi"},
        "requests": {"cpu": "2000m", "memory": "1Gi"},
    }
    sidecar = Pod(admit(new_pod(containers=[{"name": "trainer", "resources": amounts}]))).sidecar
    assert sidecar["resources"]["requests"] == sidecar["resources"]["limits"]
    assert sidecar["resources"]["limits"].keys() == {"cpu", "memory"}


def test_the_trainer_is_the_named_container_or_else_the_one_with_gpus():
    pod = new_pod(containers=[{"name": "proxy"}, gpus("model", 1)])
    assert Pod(admit(pod)).trainer["name"] == "model"
    assert admit(pod)["spec"]["containers"][0] == {"name": "proxy"}
    assert Pod(admit(pod, resource(container="proxy"))).trainer["name"] == "proxy"
    with pytest.raises(ConfigError, match="has only proxy, model"):
        admit(pod, resource(container="main"))


def test_the_kubelet_expands_nothing_in_a_users_text():
    target = resource(storage={"uri": "s3://b/$(DELTADECK_S3_SECRET_ACCESS_KEY)"})
    uri = env(Pod(admit(new_pod(), target)).sidecar)["DELTADECK_URI"]
    assert uri == "s3://b/$$(DELTADECK_S3_SECRET_ACCESS_KEY)"


def test_a_claim_that_the_pod_already_lists_is_not_listed_again():
    volume = {"name": "data", "persistentVolumeClaim": {"claimName": "store"}}
    pod = Pod(admit(new_pod(volumes=[volume]), resource(storage={"claimName": "store"})))
    assert [v for v in pod.spec["volumes"] if "persistentVolumeClaim" in v] == [volume]
    assert named(pod.sidecar["volumeMounts"], "data")["mountPath"] == "/deltadeck/store"
    assert env(pod.trainer)["DELTADECK_URI"] == "/deltadeck/store/run"


@pytest.mark.parametrize(("given", "expected"), [((30, 300), (120, 60)), ((45, 900), (45, 900))])
def test_only_default_timeouts_are_replaced(given, expected):
    toleration = {"key": "node.kubernetes.io/unreachable", "tolerationSeconds": given[1]}
    spec = admit(new_pod(terminationGracePeriodSeconds=given[0], tolerations=[toleration]))["spec"]
    assert spec["terminationGracePeriodSeconds"] == expected[0]
    assert spec["tolerations"][0]["tolerationSeconds"] == expected[1]


def test_a_pod_that_names_another_store_is_refused():
    trainer = {"name": "trainer", "env": [{"name": "DELTADECK_URI", "value": "/tmp/run"}]}
    with pytest.raises(ConfigError, match="stores in s3://b/r; remove the variable"):
        admit(new_pod(containers=[trainer]))


def test_a_resource_serves_one_workload_at_a_time():
    story = Story()
    first = story.start(job_pod("a"))
    story.start(job_pod("b"))
    with pytest.raises(ConfigError, match=r"in use by Job train \(pod a\)"):
        story.start(new_pod("c"))
    for pod in story.pods:
        story.exit(pod, 0, ended=True)
    assert Pod(story.start(new_pod("c"))).workload != Pod(first).workload


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        ("Job", {"jobset.sigs.k8s.io/jobset-name": "set"}),
        ("StatefulSet", {"leaderworkerset.sigs.k8s.io/name": "set"}),
        ("Job", {names.POD_GROUP: "together"}),
        ("Job", {"training.kubeflow.org/operator-name": "mpi-operator"}),
    ],
)
def test_a_launchers_pods_are_one_workload_whoever_owns_each(kind, labels):
    pods = [Pod(admit(new_pod(name, owner(kind, name=name), labels))) for name in "ab"]
    assert pods[0].workload == pods[1].workload


def test_a_deployment_is_one_workload_across_revisions():
    pods = [
        new_pod("pod", owner("ReplicaSet", "apps/v1", f"web-{h}"), {"pod-template-hash": h})
        for h in ("aaa", "bbb")
    ]
    assert {Pod(admit(pod)).workload for pod in pods} == {"Deployment/web/"}


@pytest.mark.parametrize(
    ("spec", "owners", "ours"),
    [
        ({"backoffLimit": 6}, [], True),
        ({"backoffLimit": 0}, [], False),
        ({"backoffLimit": 6, "podFailurePolicy": {}}, [], False),
        ({"backoffLimit": 6}, [owner("JobSet")], True),
        ({"backoffLimit": 0}, [owner("JobSet")], False),
    ],
)
def test_a_jobs_budget_is_taken_over_only_when_it_has_no_rules_of_its_own(spec, owners, ours):
    job = {"metadata": {"ownerReferences": owners}, "spec": spec | {"template": new_pod()}}
    admitted = admit_job(job).body["spec"]
    assert admitted["podReplacementPolicy"] == "Failed"
    assert (admitted["backoffLimit"] > spec["backoffLimit"]) is ours
    assert (names.BUDGET in Pod(admitted["template"]).annotations) is ours


def test_a_sized_cache_is_an_empty_dir_that_the_pod_asks_for():
    target = resource(cache={"size": "8Gi"})
    once = admit(new_pod(), target)
    pod = Pod(once)
    assert named(pod.spec["volumes"], "deltadeck-cache")["emptyDir"] == {"sizeLimit": "8Gi"}
    for container in (pod.trainer, pod.sidecar):
        mount = named(container["volumeMounts"], "deltadeck-cache")
        assert env(container)["DELTADECK_CACHE"] == mount["mountPath"]
        assert env(container)["DELTADECK_CACHE_SIZE"] == str(8 << 30)
    assert pod.sidecar["resources"]["requests"]["ephemeral-storage"] == "8192Mi"
    assert "ephemeral-storage" not in pod.sidecar["resources"]["limits"]
    assert admit(once, target) == once

    trainer = {"name": "trainer", "resources": {"limits": {"ephemeral-storage": "1Gi"}}}
    limited = Pod(admit(new_pod(containers=[trainer]), target))
    assert limited.sidecar["resources"]["limits"]["ephemeral-storage"] == "8192Mi"


def test_a_cache_in_the_pods_own_volume_keeps_within_it():
    target = resource(cache={"volume": "ssd"})
    memory = {"name": "ssd", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}
    pod = Pod(admit(new_pod(volumes=[memory]), target))
    assert named(pod.sidecar["volumeMounts"], "ssd")["mountPath"] == "/deltadeck/cache"
    assert env(pod.sidecar)["DELTADECK_CACHE_SIZE"] == str(1 << 30)
    assert pod.sidecar["resources"]["limits"]["memory"] == f"{256 + 512 + 1024}Mi"

    claim = {"name": "ssd", "persistentVolumeClaim": {"claimName": "local"}}
    assert "DELTADECK_CACHE_SIZE" not in env(Pod(admit(new_pod(volumes=[claim]), target)).sidecar)
    with pytest.raises(ConfigError, match='volume "ssd", which the pod does not have'):
        admit(new_pod(), target)
    with pytest.raises(ConfigError, match="give it a sizeLimit"):
        admit(new_pod(volumes=[{"name": "ssd", "emptyDir": {"medium": "Memory"}}]), target)
