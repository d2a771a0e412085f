"""What a user or a queue does on purpose is no failure."""

import msgspec
import pytest

from deltadeck.reports import CheckpointSummary, Directives
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Delete, Patch
from deltadeck_operator.api.pods import Pod
from tests.operator.objects import Story, deleted, job_pod, new_pod, owner, patched, started, told

LISTED = {"steps": [5, 10], "checkpoints": [CheckpointSummary(5, 1e9, ["prod"])]}


@pytest.mark.parametrize("pending", [False, True])
def test_a_suspended_job_spends_no_restart(pending):
    story, *pods = started(job_pod("a"), job_pod("b"), recovery={"maxRestarts": 0})
    for _ in range(3):
        story.job["spec"]["suspend"] = True
        for pod in pods:
            pod["status"]["phase"] = "Pending" if pending else "Running"
            story.delete(pod)
        actions = story.act()
        story.remove(*pods)
        story.job["spec"]["suspend"] = False
        pods = [story.start(job_pod(name)) for name in "ab"]
        actions += story.act()
        assert not any(Pod(pod).gated for pod in pods)
        assert not (patched(actions, "backoffLimit") or "TrainerFailed" in told(actions))
    assert story.status.restarts == 0


def test_a_job_that_was_suspended_and_resumed_while_the_operator_was_away_spends_none():
    story, a = started(job_pod("a"))
    story.wait(60)
    story.remove(a)
    resumed = {"type": "Suspended", "status": "False", "lastTransitionTime": story.now.isoformat()}
    story.job["status"] = {"conditions": [resumed]}
    story.act()
    b = story.start(job_pod("b"))
    story.act()
    assert story.status.restarts == 0
    story.delete(b)
    assert "TrainerFailed" in told(story.act())


def test_a_job_whose_budget_is_spent_fails_even_if_no_pod_has_been_counted():
    story, a = started(job_pod("a"))
    story.exit(a, 1, ended=True)
    story.act()
    story.change(recovery={"maxRestarts": 0})
    assert Pod(story.start(job_pod("b"))).gated
    actions = story.act()
    assert (patched(actions, "backoffLimit"), deleted(actions).keys()) == ({"train"}, {"b"})


def test_a_limit_that_the_user_sets_on_the_job_later_is_in_force():
    story, a = started(job_pod("a"))
    story.job["spec"]["backoffLimit"] = 2
    story.exit(a, 1)
    assert not patched(story.act(), "finalizers")


def revision(name):
    replicas = owner("ReplicaSet", "apps/v1", f"web-{name}")
    return new_pod(name, replicas, {"pod-template-hash": name}, restartPolicy="Always")


def test_a_rolling_update_leaves_the_new_pod_alone():
    story, old = started(revision("old"))
    new = story.start(revision("new"))
    story.hear(new)
    actions = story.act()
    story.exit(old, 1)  # The new trainer has taken the store over.
    actions += story.act()
    story.delete(old)
    actions += story.act()
    story.remove(old)
    assert not deleted(actions + story.act())
    assert (story.status.restarts, story.condition("Protected")[0]) == (0, "True")


def test_a_new_revision_starts_although_the_old_one_has_spent_its_budget():
    story, old = started(revision("old"), recovery={"maxRestartsWithoutProgress": 0})
    story.exit(old, 1)
    story.act()
    story.remove(old)
    story.start(revision("new"))
    assert patched(story.act(), names.GATE) == {"new"}


def ray_cluster(**spec):
    def node(name, kind):
        labels = {"ray.io/cluster": "ray", "ray.io/node-type": kind}
        return new_pod(name, owner("RayCluster", "ray.io/v1"), labels)

    return started(node("head", "head"), node("a", "worker"), node("b", "worker"), **spec)


def test_ray_scales_down_and_loses_workers_with_no_other_pod_stopped():
    story, _, a, b = ray_cluster()
    story.delete(a)
    assert not story.act(Delete)
    assert story.status.restarts == 0
    story.exit(b, 137, ended=True)
    assert not story.act(Delete)
    assert (story.status.restarts, story.condition("Protected")[0]) == (1, "True")


def test_rays_head_outlives_a_hang():
    story, _, a, _ = ray_cluster(recovery={"stallTimeout": "1m"})
    story.wait(61)
    story.hear(a, idle_seconds=61)
    assert deleted(story.act()).keys() == {"a", "b"}


def test_a_jobset_with_no_rules_is_healed_as_any_job():
    labels = {"jobset.sigs.k8s.io/jobset-name": "set"}
    story, a, _ = started(job_pod("a", labels=labels), job_pod("b", labels=labels))
    story.exit(a, 1)
    actions = story.act()
    assert (deleted(actions).keys(), patched(actions, "finalizers")) == ({"b"}, {"a", "b"})


def roll_back(story, request):
    story.resource.metadata["annotations"] = {names.ROLLBACK: request}
    actions = story.act()
    story.wait(12)
    return actions + story.act()


def rollback_of(pod):
    return msgspec.json.decode(Pod(pod).annotations[names.DIRECTIVES], type=Directives).rollback


@pytest.mark.parametrize("request_", ["5", " prod "])
def test_a_rollback_restarts_the_workload_once_and_spends_nothing(request_):
    story, a = started(job_pod("a", backoff_limit=0))
    story.hear(a, 10, LISTED)
    actions = roll_back(story, request_)
    assert (deleted(actions), patched(actions, "finalizers")) == ({"a": None}, {"a"})
    story.remove(a)
    b = story.start(job_pod("b", backoff_limit=0))
    assert not story.act(Patch | Delete)
    assert (rollback_of(b)[1], story.status.restarts) == (5, 0)

    roll_back(story, "")
    story.hear(b, 10, LISTED)
    assert deleted(roll_back(story, request_)) == {"b": None}
    story.remove(b)
    assert rollback_of(story.start(job_pod("c"))) not in (None, rollback_of(b))


@pytest.mark.parametrize(
    ("request_", "advice"), [("7", "the newest are 5, 10"), ("prd", "are: prod"), ("-5", "no step")]
)
def test_a_rollback_to_what_does_not_exist_stops_nothing(request_, advice):
    story, a = started(job_pod("a"))
    story.hear(a, 10, LISTED)
    actions = roll_back(story, request_)
    assert advice in told(actions)["RollbackRefused"]
    assert not deleted(actions)


def test_a_resource_that_is_created_with_an_old_annotation_rolls_nothing_back():
    story = Story()
    assert "created with it" in told(roll_back(story, "5"))["RollbackRefused"]
    assert rollback_of(story.start(job_pod("a"))) is None


def test_workers_that_their_launcher_cleans_up_after_a_success_are_no_failure():
    story, a, b = started(*(new_pod(name, owner("PyTorchJob", "kubeflow.org/v1")) for name in "ab"))
    story.exit(a, 0, ended=True)
    story.act()
    story.delete(b)
    assert "TrainerFailed" not in told(story.act())
    assert story.condition("Stalled") == ("False", "Progressing")
