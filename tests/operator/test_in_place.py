"""A group whose pods restart their containers keeps its pods."""

import msgspec
import pytest

from deltadeck.reports import Directives
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Patch
from deltadeck_operator.api.pods import Pod
from tests.operator.objects import deleted, job_pod, new_pod, owner, patched, started


def member(name, **fields):
    return job_pod(name, restartPolicy="OnFailure", **fields)


def attach(story, pods, generation):
    story.wait(5)
    for rank, pod in enumerate(pods):
        step = None if rank else story.status.last_step + 1
        story.hear(pod, step, rank=rank, generation=generation)
    actions = story.act()
    story.wait(60)
    return actions


def group(make=member, **spec):
    story, *pods = started(*map(make, "abc"), **spec)
    attach(story, pods, 1)
    return story, *pods


def told_to_exit(actions):
    sent = {
        action.name: action.changes["metadata"]["annotations"][names.DIRECTIVES]
        for action in actions
        if isinstance(action, Patch) and names.DIRECTIVES in str(action.changes)
    }
    directives = {name: msgspec.json.decode(text, type=Directives) for name, text in sent.items()}
    return {name: given.exit_generation for name, given in directives.items()}


def stateful(name):
    return new_pod(name, owner("StatefulSet", "apps/v1"), restartPolicy="Always")


@pytest.mark.parametrize("make", [member, stateful])
def test_each_crash_has_the_other_trainers_exit_and_counts_once(make):
    story, a, b, c = group(make)
    for restart in (1, 2):
        story.exit(b, 137)
        story.hear(b, attached=False)
        actions = story.act()
        assert told_to_exit(actions) == {"a": restart, "c": restart}
        story.rerun(b)
        story.wait(2)
        # The first to come back has met the old rank 0, and crashes with it.
        for pod in (a, b, c):
            story.exit(pod, 75)
            story.hear(pod, attached=False)
            actions += story.act()
        assert story.condition("Protected") == ("False", "Restarting")
        story.rerun(a, b, c)
        actions += attach(story, (a, b, c), restart + 1)
        assert not deleted(actions + story.act())
        assert story.status.restarts == restart


def test_a_group_that_formed_again_while_the_operator_was_away_is_left_alone():
    story, a, b, c = group()
    for pod in (a, b, c):
        story.exit(pod, 1)
    story.rerun(a, b, c)
    assert not patched(attach(story, (a, b, c), 2), "exit_generation")
    assert (story.status.restarts, story.status.recovery.cause) == (1, None)


def test_a_trainer_that_does_not_go_is_replaced_with_its_pod():
    story, a, b, c = group()
    story.exit(b, 1)
    story.exit(a, 75)
    story.rerun(a, b)
    story.hear(a, attached=False)
    story.hear(b, attached=False)
    assert not deleted(story.act())
    story.wait(31)
    actions = story.act()
    assert (deleted(actions), patched(actions, "finalizers")) == ({"c": 5}, {"c"})
    story.remove(c)
    attach(story, (a, b, story.start(member("d"))), 2)
    assert story.status.restarts == 1


def test_an_evicted_pod_saves_with_its_peers_and_only_it_is_replaced():
    story, a, b, c = group()
    story.delete(c, "EvictionByEvictionAPI")
    actions = story.act()
    story.wait(100)
    actions += story.act()
    assert not told_to_exit(actions), "the last save needs every rank"
    story.exit(a, 143)
    story.hear(a, attached=False)
    story.remove(c)
    actions += story.act()
    assert told_to_exit(actions) == {"b": 1}
    d = story.start(member("d"))
    actions += story.act()
    story.exit(b, 75)
    story.rerun(a, b)
    assert not deleted(actions + attach(story, (a, b, d), 2))
    assert story.status.restarts == 1


def test_a_job_with_its_own_limit_is_not_charged_for_the_peers_containers():
    story, a, _, _ = group(lambda name: member(name, backoff_limit=2))
    story.exit(a, 1)
    actions = story.act()
    assert deleted(actions).keys() == {"a", "b", "c"}
    assert patched(actions, "finalizers") == {"b", "c"}


def test_a_group_that_never_forms_is_counted_and_ends_with_its_logs_kept():
    story, *pods = started(*map(member, "ab"))
    story.replies.clear()
    story.status.last_step = story.status.last_checkpoint_time = None
    for _ in range(4):
        story.wait(10)
        story.rerun(*pods)
        story.wait(2)
        for pod in pods:
            story.exit(pod, 1)
            actions = story.act()
    assert story.status.restarts == 3
    assert story.condition("Stalled") == ("True", "RestartsExhausted")
    assert patched(actions, "activeDeadlineSeconds") == {"a", "b"}
    assert not (deleted(actions) or patched(actions, "backoffLimit"))
    for pod in pods:
        pod["status"]["phase"] = "Failed"
    assert patched(story.act(), "backoffLimit") == {"train"}
    assert not any(Pod(pod).deleting for pod in pods)
