"""The examples, from their own manifests: killed, resumed, and equal to an unbroken run."""

import os
import re
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from deltadeck.demo.ratings import generate_clicks
from e2e import manifests
from e2e.cluster.commands import wait_for
from e2e.cluster.tools import REPOSITORY
from e2e.manifests import Manifest
from e2e.runs import FINISHED, RESUMED
from e2e.space import Space, container_status, name_of


@pytest.fixture
def ratings_file(tmp_path: Path, measured) -> Path:
    """The file that $RATINGS_FILE names, else generated ratings."""
    given = os.environ.get("RATINGS_FILE")
    measured(f"ratings: {given or 'generated'}")
    if given:
        return Path(given).resolve(strict=True)
    made = generate_clicks(100_000, users=20_000, items=10_000)
    rows = enumerate(zip(made.users, made.items, made.scores, strict=True), 1_400_000_000)
    path = tmp_path / "ratings.dat"
    path.write_text("".join(f"{u}::{i}::{score:.0f}::{time}\n" for time, (u, i, score) in rows))
    return path


def upload(space: Space, ratings_file: Path) -> None:
    data = manifests.example("ratings/data.yaml")
    data["PersistentVolumeClaim"]["spec"]["storageClassName"] = ""
    space.provide_volume("ratings")
    space.apply(*data.values())
    space.kubectl("wait", "--for=condition=Ready", "pod/ratings-upload", "--timeout=120s")
    space.kubectl("cp", ratings_file, "ratings-upload:/data/ratings.dat")
    space.kubectl("delete", "pod", "ratings-upload", "--now", "--wait=false")


def configured(path: str, storage: Manifest, *arguments: str) -> dict[str, Manifest]:
    objects = manifests.example(path)
    objects["DeltaCheckpoint"]["spec"] |= {"storage": storage, "every": 10}
    trainer = objects["Job"]["spec"]["template"]["spec"]["containers"][0]
    trainer["args"] = list(arguments)
    trainer["env"] = trainer.get("env", []) + manifests.variables(manifests.NO_METADATA)
    return objects


def unbroken_ending(space: Space, job: Manifest, steps: str) -> str:
    """The last line of the same Job, run with no label and no checkpoints."""
    job = deepcopy(job)
    name, template = name_of(job), job["spec"]["template"]
    template["metadata"] = {}
    template["spec"]["containers"][0]["args"] = [steps, "--no-checkpoints"]
    space.apply(job)
    space.wait_job(name)
    pods = space.get("pods", f"-l=batch.kubernetes.io/job-name={name}")["items"]
    ending = space.wait_log(min(pods, key=name_of), FINISHED)[0]
    space.kubectl("delete", "job", name, "--cascade=foreground")
    return ending


def test_a_killed_trainer_resumes_from_merged_deltas(space, minio, storage, ratings_file):
    upload(space, ratings_file)
    objects = configured("ratings/job.yaml", storage, "--steps=1000", "--step-delay=0.025")
    expected = unbroken_ending(space, objects["Job"], "--steps=1000")
    space.apply(*objects.values())

    (first,) = space.wait_trainers()
    (sidecar,) = first["spec"]["initContainers"]
    assert (sidecar["name"], sidecar["restartPolicy"]) == ("deltadeck", "Always")
    shown = space.wait_checkpoint(name="ratings")
    space.wait_condition("Protected", "Checkpointing", "ratings")

    # The trainer is held still meanwhile, so that a slow merge cannot let it finish first.
    (merge,) = wait_for("a merge Job", space.merge_jobs)
    space.signal(first, "SIGSTOP")
    space.wait_job(name_of(merge))
    listing = minio.listing(storage)
    assert listing[-1]["step"] > shown

    space.signal(first, "SIGKILL")
    (second,) = space.wait_trainers(after=[first])
    resumed, from_merges = map(int, space.wait_log(second, RESUMED).groups())
    assert resumed == listing[-1]["step"]
    assert from_merges > 0
    assert (
        container_status(space.get("pod", name_of(first)))["state"]["terminated"]["exitCode"] == 137
    )

    shown = space.wait_checkpoint(resumed, "ratings")
    space.kubectl("delete", "pod", name_of(second), "--wait=false")
    (third,) = space.wait_trainers(after=[first, second])
    assert shown <= int(space.wait_log(third, RESUMED)[1]) < 1000

    space.wait_job("ratings")
    assert space.wait_log(third, FINISHED)[0] == expected
    assert space.wait_checkpoint(999, "ratings") == 1000
    assert space.status("ratings")["restarts"] == 2
    space.wait_condition("Protected", "Completed", "ratings")


def test_a_dlrm_on_two_pods_resumes_after_one_is_killed(space, storage):
    objects = configured("dlrm/job.yaml", storage, "--steps=200", "--step-delay=0.05")
    space.apply(objects["Service"])
    expected = unbroken_ending(space, objects["Job"], "--steps=200")
    space.apply(*objects.values())

    first = space.wait_trainers(2)
    shown = space.wait_checkpoint(name="dlrm")
    space.signal(first[1], "SIGKILL")

    second = space.wait_trainers(2, after=first)
    assert shown <= int(space.wait_log(second[0], r"resumed at step (\d+) .* node's copy")[1]) < 200
    space.wait_job("dlrm")
    assert space.wait_log(second[0], FINISHED)[0] == expected
    assert space.status("dlrm")["restarts"] == 1


def test_the_quick_starts_yaml_gives_a_pod_with_the_sidecar(space):
    page = (REPOSITORY / "docs/kubernetes.md").read_text()
    (block,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    # The page leaves out the security context. With no Secret, the pod never starts.
    space.lift_pod_security()
    space.apply(*yaml.safe_load_all(block))
    (pod,) = wait_for("the Job's pod", space.pods)
    assert [container["name"] for container in pod["spec"]["initContainers"]] == ["deltadeck"]
    space.wait_condition("Protected", "Starting", "my-model")
