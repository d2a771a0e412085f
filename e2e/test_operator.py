"""The operator's own life: killed, upgraded, confined, uninstalled and cut off."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e import manifests
from e2e.cluster.commands import CommandError, run, wait_for
from e2e.cluster.images import Image
from e2e.cluster.tools import REPOSITORY
from e2e.manifests import NAME, checkpoint
from e2e.runs import assert_finishes_as_if_unbroken, first_step, last_step
from e2e.space import name_of, uid_of

pytestmark = pytest.mark.full

FIRST_RELEASE = "bf37b86"
ACCOUNT = "--as=system:serviceaccount:deltadeck-system:deltadeck"


def may(cluster, *request):
    try:
        return cluster.kubectl("auth", "can-i", *request, ACCOUNT).strip() == "yes"
    except CommandError as refusal:
        assert "\nno" in str(refusal)
        return False


def injects(space):
    labels = {"deltadeck.io/checkpoint": "probe"}
    admitted = space.apply(manifests.pod(manifests.idle(), "probe", labels), dry_run=True)
    return "initContainers" in admitted["spec"]


def assert_admits_throughout(space, change):
    with ThreadPoolExecutor() as background:
        changing, answers = background.submit(change), []
        while not changing.done():
            answers.append(injects(space))
        changing.result()
    assert len(answers) > 10
    assert all(answers)


def test_a_run_outlives_an_operator_that_is_killed_in_a_merge(space, cluster, release, storage):
    space.apply(checkpoint(storage), manifests.job(manifests.pod_spec()))
    pods = space.wait_trainers()
    nodes = list(map(cluster.node_name, (1, 2)))
    # The merge waits for a node, so that it cannot end before the operator does.
    cluster.kubectl("cordon", *nodes)
    try:
        (merge,) = wait_for("a merge Job", space.merge_jobs)
        for replica in release.pods():
            release.space.signal(replica, "SIGKILL", "operator")
    finally:
        cluster.kubectl("uncordon", *nodes)
    space.wait_condition("Merged", "Succeeded")
    assert list(map(name_of, space.merge_jobs())) == [name_of(merge)]
    space.wait_checkpoint(last_step(space.log(pods[0])))
    assert space.status()["restarts"] == 0
    release.wait_ready()


def test_a_failing_job_of_the_first_release_outlives_the_upgrade(
    space, cluster, release, minio, storage, tmp_path
):
    run("git", "archive", f"--output={tmp_path}/source.tar", FIRST_RELEASE, cwd=REPOSITORY)
    run("tar", "--extract", "--file=source.tar", cwd=tmp_path)
    first = Image("deltadeck-first", tmp_path / "Dockerfile", tmp_path)
    cluster.load_images([first])
    # That release's library too, from its image: a second image with torch would take minutes.
    spec = manifests.pod_spec(PYTHONPATH="/first", NUMBA_CACHE_DIR="/tmp/numba")
    (trainer,) = spec["containers"]
    trainer["volumeMounts"].append({"name": "first", "mountPath": "/first"})
    copy = {"name": "copy", "image": first.tag, "command": ["cp", "-r", "/src/deltadeck", "/first"]}
    spec["initContainers"] = [trainer | copy | {"env": []}]
    spec["volumes"].append({"name": "first", "emptyDir": {}})
    try:
        release.install(chart=tmp_path / "charts/deltadeck", image=first)
        space.apply(checkpoint(storage, "probe"), checkpoint(storage), manifests.job(spec))
        pods = space.wait_trainers()
        step = space.wait_checkpoint()
        secret = release.space.get("secret", "deltadeck")["data"]["tls.crt"]

        def upgrade():
            space.signal(pods[0], "SIGKILL")
            release.install("certificate.renewBeforeDays=9999")

        assert_admits_throughout(space, upgrade)
    except BaseException:
        release.install()
        raise
    assert release.space.get("secret", "deltadeck")["data"]["tls.crt"] != secret
    assert "STALLED%" in space.kubectl("get", "deltacheckpoints", "-o=wide")

    pods = space.wait_trainers(after=pods)
    space.wait_checkpoint(max(step, first_step(space, pods[0])[0]))
    space.signal(pods[0], "SIGKILL")
    pods = space.wait_trainers(after=pods)
    assert pods[0]["spec"]["initContainers"][-1]["image"] == first.tag
    steps = assert_finishes_as_if_unbroken(space, minio, pods)
    wait_for("the last merge", lambda: not space.status()["merge"]["owed"])
    assert (space.status()["restarts"], space.status()["lastStep"]) == (2, steps)
    merges = [job["spec"]["template"]["spec"]["containers"][0] for job in space.merge_jobs()]
    assert {merge["image"] for merge in merges} == {first.tag}


def test_uninstalling_leaves_training_running_and_a_rendered_namespaced_operator_takes_over(
    space, cluster, release, minio, storage
):
    space.apply(
        checkpoint(storage, "probe"), checkpoint(storage), manifests.job(manifests.pod_spec())
    )
    pods = space.wait_trainers()
    space.wait_checkpoint()
    assert may(cluster, "list", "pods", "--all-namespaces")
    for verb in ("get", "list"):
        assert not may(cluster, verb, "secrets", f"--namespace={release.space.name}")
        assert not may(cluster, verb, "secrets", f"--namespace={space.name}")

    try:
        release.uninstall()
        step = last_step(space.log(pods[0]))
        wait_for("a new checkpoint", lambda: minio.listing(storage)[-1]["step"] > step)
        assert "finalizers" not in space.get("deltacheckpoint", NAME)["metadata"]
        space.kubectl("delete", "deltacheckpoint", "probe", "--timeout=20s")

        # As Argo CD does it: each rendering has another certificate.
        def apply_rendering():
            rendered = release.render(f"namespaces={{{space.name}}}", "installCrd=false")
            cluster.kubectl("apply", "-f=-", stdin=rendered)
            release.wait_ready()

        apply_rendering()
        space.apply(checkpoint(storage, "probe"))
        wait_for("the webhook", lambda: injects(space))
        replicas = set(map(uid_of, release.pods()))
        assert_admits_throughout(space, apply_rendering)
        assert replicas.isdisjoint(map(uid_of, release.pods()))
        assert not may(cluster, "list", "pods", "--all-namespaces")
        assert not injects(minio.space)
        space.wait_checkpoint(step)
        space.signal(pods[0], "SIGKILL")
        assert_finishes_as_if_unbroken(space, minio, space.wait_trainers(after=pods))
        assert space.status()["restarts"] == 1
    finally:
        rendered = release.render(f"namespaces={{{space.name}}}", "installCrd=false")
        cluster.kubectl("delete", "--ignore-not-found", "-f=-", stdin=rendered)
        release.install()


def test_the_operator_recovers_when_its_connections_go_silent(space, cluster, release, storage):
    """Every open connection to the API server, watches included, loses its packets for good."""
    replicas = release.pods()
    nodes = {replica["spec"]["nodeName"] for replica in replicas}
    hook = "{ type filter hook forward priority -10 ; }"
    for node in nodes:
        cluster.on_node(node, "nft", f"add table ip silence; add chain ip silence lose {hook}")
    try:
        for replica in replicas:
            sockets = release.space.kubectl("exec", name_of(replica), "--", "cat", "/proc/net/tcp")
            ports = [str(int(port, 16)) for port in re.findall(r":(\w{4}) \w{8}:01BB 01", sockets)]
            assert len(ports) >= 3
            for side, port in (("saddr", "sport"), ("daddr", "dport")):
                rule = f"ip {side} {replica['status']['podIP']} tcp {port} {{ {','.join(ports)} }}"
                cluster.on_node(
                    replica["spec"]["nodeName"], "nft", f"add rule ip silence lose {rule} drop"
                )
        space.apply(checkpoint(storage))
        space.wait_condition("Ready", "Accepted", seconds=150)
    finally:
        for node in nodes:
            cluster.on_node(node, "nft", "delete table ip silence")
    release.wait_ready()
