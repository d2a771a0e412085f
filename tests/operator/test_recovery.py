import pytest

from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Announce, Create, Delete, Patch
from deltadeck_operator.api.pods import Pod
from tests.operator.objects import deleted, job_pod, new_pod, owner, patched, started


def fail_once(story, name):
    """The only running pod crashes, and the Job replaces it."""
    story.exit(story.pods[-1], 1, ended=True)
    story.act()
    return story.start(job_pod(name))


def test_peers_that_crash_in_sympathy_make_one_restart_that_the_job_never_counts():
    story, a, b, c = started(job_pod("a"), job_pod("b"), job_pod("c"))
    story.exit(b, 137, "OOMKilled")
    story.wait(1)
    story.exit(a, 1)
    actions = story.act()
    assert patched(actions, "finalizers") == {"a", "b", "c"}
    assert deleted(actions) == {"c": 5}
    assert Announce("TrainerFailed", "the trainer in pod b ran out of memory", True) in actions

    story.exit(c, 1, ended=True)
    assert not story.act(Announce)
    story.remove(a, b, c)
    for name in "def":
        story.start(job_pod(name))
        assert not deleted(story.act())
    assert story.status.restarts == 1


def test_an_eviction_gives_the_peers_their_whole_grace_period():
    story, a, _ = started(job_pod("a"), job_pod("b"))
    story.delete(a, "EvictionByEvictionAPI")
    assert deleted(story.act()) == {"b": None}


def test_a_replacement_waits_until_every_old_pod_has_gone():
    story, a, b = started(job_pod("a"), job_pod("b"))
    story.exit(a, 1, ended=True)
    story.act()
    story.delete(b)
    assert Pod(story.start(job_pod("c"))).gated
    assert not patched(story.act(), names.GATE)
    story.remove(b)
    assert patched(story.act(), names.GATE) == {"c"}


def test_a_pod_that_vanished_while_the_operator_was_away_restarts_its_peers():
    story, a, _ = started(job_pod("a"), job_pod("b"))
    story.remove(a)
    story.start(job_pod("c"))
    assert deleted(story.act()).keys() == {"b", "c"}


def test_a_deleted_workload_counts_no_restart_and_the_next_starts_afresh():
    story, a = started(job_pod("a"))
    story.remove(a)
    story.act()
    story.start(new_pod("b", owner(name="other")))
    story.act()
    assert (story.status.restarts, story.status.recovery.cause) == (0, None)


def test_a_rank_that_finishes_first_is_no_failure():
    story, a, b = started(job_pod("a"), job_pod("b"))
    story.exit(a, 0, ended=True)
    assert not deleted(story.act())
    story.remove(a)
    story.exit(b, 0, ended=True)
    assert not deleted(story.act())
    assert story.condition("Protected") == ("True", "Completed")


def test_a_lone_container_is_left_to_the_kubelet_and_each_crash_counts_once():
    story, a = started(job_pod("a", restartPolicy="OnFailure"))
    for crashes in (1, 2):
        story.exit(a, 1)
        assert not deleted(story.act() + story.act())
        assert story.status.restarts == crashes


def test_a_job_with_its_own_limit_counts_its_crashes_but_not_the_peers_that_we_stop():
    story, a, _ = started(job_pod("a", backoff_limit=2), job_pod("b", backoff_limit=2))
    story.exit(a, 1)
    assert patched(story.act(), "finalizers") == {"b"}


def test_a_jobset_is_left_to_restart_itself_unless_it_hangs():
    pods = (new_pod(n, owner(name=n), {"jobset.sigs.k8s.io/jobset-name": "set"}) for n in "ab")
    story, a, b = started(*pods, recovery={"stallTimeout": "1m"})
    story.exit(a, 1)
    assert not story.act(Patch | Delete)
    story.wait(61)
    story.hear(b, idle_seconds=61)
    assert deleted(story.act()).keys() == {"b"}


@pytest.mark.parametrize(("timeout", "restarted"), [(None, False), ("2m", False), ("1m", True)])
def test_a_trainer_that_stops_stepping_is_restarted_only_past_its_timeout(timeout, restarted):
    story, a = started(job_pod("a"), recovery={"stallTimeout": timeout})
    story.wait(90)
    story.hear(a, idle_seconds=90)
    assert bool(deleted(story.act())) is restarted


def test_a_pod_is_removed_by_force_only_once_its_node_is_silent():
    story, a = started(job_pod("a"))
    ready = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]
    a["status"]["conditions"] = ready
    story.delete(a, "DeletionByTaintManager")
    assert not deleted(story.act())
    story.replies.clear()
    assert deleted(story.act()) == {"a": 0}


def test_a_pod_long_past_its_grace_period_is_removed_by_force():
    story, a = started(job_pod("a"))
    story.delete(a)
    story.replies.clear()
    story.wait(120)
    assert not deleted(story.act())
    story.wait(31)
    assert deleted(story.act()) == {"a": 0}


def test_restarts_without_progress_wait_longer_each_time_until_a_checkpoint_lands():
    story, _ = started(job_pod("0"))
    assert not Pod(fail_once(story, "1")).gated
    for wait in (10, 20, 40):
        story.act()
        held = fail_once(story, "held")
        story.wait(wait - 2)
        assert not patched(story.act(), names.GATE)
        story.wait(1)
        assert patched(story.act(), names.GATE) == {"held"}
        story.remove(held)
        running = story.start(job_pod(f"after-{wait}"))
    story.act()
    assert story.condition("Stalled") == ("True", "NoProgress")
    story.hear(running, step=20)
    story.act()
    assert story.condition("Stalled") == ("False", "Progressing")
    assert not Pod(fail_once(story, "last")).gated


def test_only_the_last_failures_pods_are_kept():
    story, _ = started(job_pod("a"))
    b = fail_once(story, "b")
    assert not deleted(story.act())
    story.exit(b, 1, ended=True)
    assert deleted(story.act()).keys() == {"a"}


def test_a_spent_budget_fails_the_job():
    story, _ = started(job_pod("a"), recovery={"maxRestarts": 1})
    b = fail_once(story, "b")
    story.act()
    story.exit(b, 1)
    assert not story.act(Patch), "a Job that failed now would delete the pod, and its log"
    story.exit(b, 1, ended=True)
    actions = story.act()
    assert patched(actions, "backoffLimit") == {"train"}
    assert not patched(actions, "finalizers")
    assert story.condition("Stalled") == ("True", "RestartsExhausted")


def test_a_spent_budget_holds_a_stateful_set_until_it_is_raised():
    pod = new_pod("a", owner("StatefulSet", "apps/v1"), restartPolicy="Always")
    story, a = started(pod, recovery={"maxRestarts": 0})
    story.exit(a, 1)
    assert deleted(story.act()).keys() == {"a"}
    story.remove(a)
    story.start(pod)
    story.wait(3600)
    assert not patched(story.act(), names.GATE)
    story.change(recovery={"maxRestarts": 1})
    assert patched(story.act(), names.GATE) == {"a"}


def save_template(story):
    (saved,) = (action.body for action in story.act(Create) if action.kind == "podtemplates")
    saved["metadata"]["uid"] = "template"
    story.templates.append(saved)


def test_a_failed_bare_pod_is_saved_then_deleted_then_created_again():
    story, a = started(new_pod("a"))
    story.exit(a, 1, ended=True)
    save_template(story)
    assert deleted(story.act()).keys() == {"a"}
    story.remove(a)
    (again,) = story.act(Create)
    assert "nodeName" not in again.body["spec"]
    assert Pod(story.start(again.body)).workload == Pod(a).workload
    assert [action.kind for action in story.act(Create | Delete)] == ["podtemplates"]
    assert story.status.restarts == 1


def test_a_bare_pod_that_was_evicted_between_two_passes_comes_back_on_its_chosen_node():
    story, a = started(new_pod("a", nodeName="chosen"))
    story.delete(a, "EvictionByEvictionAPI")
    story.remove(a)
    story.departed.append(a)
    save_template(story)
    assert story.act(Create)[0].body["spec"]["nodeName"] == "chosen"


def test_a_bare_pod_that_its_user_deleted_stays_deleted():
    story, a = started(new_pod("a"))
    story.delete(a)
    actions = story.act()
    story.exit(a, 143, ended=True)
    actions += story.act()
    story.remove(a)
    assert not [a for a in actions + story.act() if isinstance(a, Create) and a.kind != "jobs"]


def test_a_pod_that_was_labelled_by_hand_is_reported_and_never_touched():
    story, a = started(new_pod("a"))
    del a["spec"]["initContainers"]
    story.resource.status.recovery.members.clear()
    story.exit(a, 1)
    assert not story.act(Patch | Delete | Create)
    assert story.condition("Protected") == ("False", "NoSidecar")
