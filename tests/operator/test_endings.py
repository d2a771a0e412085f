"""The status and the events say how training really ended."""

import pytest

from deltadeck_operator.api.pods import Pod
from tests.operator.objects import Story, deleted, job_pod, patched, started, told

TWO = [{"name": "trainer"}, {"name": "helper"}]


def saved(story, step, durable=None):
    return {"step": step, "durable_step": durable or step, "durable_time": story.now.timestamp()}


def test_the_last_save_shows_without_a_merge():
    story, a, b = started(job_pod("a"), job_pod("b"))
    story.wait(5)
    story.exit(a, 0, **saved(story, 17))
    story.exit(b, 0)
    assert not told(story.act())
    assert story.condition("Protected") == ("Unknown", "Finishing")
    story.exit(b, 0, **saved(story, 17))
    assert told(story.act())["Stopped"] == "training stopped at step 17, which is saved"
    assert (story.status.last_step, story.condition("Protected")) == (17, ("True", "Completed"))
    assert not told(story.act())


def test_a_stop_counts_the_steps_that_any_rank_has_not_saved():
    story, a, b = started(job_pod("a"), job_pod("b"))
    story.wait(5)
    story.exit(a, 1, **saved(story, 30, durable=20))
    assert "StepsLost" not in told(story.act())
    story.exit(b, 1, **saved(story, 29, durable=25))
    assert "10 step(s) after 20 were not saved" in told(story.act())["StepsLost"]
    assert story.status.last_step == 20


def test_a_pod_that_leaves_no_report_vouches_for_nothing():
    story, a, b = started(job_pod("a"), job_pod("b"))
    story.wait(5)
    story.exit(a, 1, **saved(story, 30))
    story.remove(b)
    assert "known is step 10" in told(story.act())["StopUnreported"]
    assert story.status.last_step == 10


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        ({"step": None}, "NoTrainer"),
        ({"step": 0, "durable_step": 0}, "NothingStored"),
        ({"step": 9, "durable_step": 0}, "StepsLost"),
    ],
)
def test_pods_that_succeed_with_their_work_unstored_are_not_protected(report, reason):
    story = Story()
    story.exit(story.start(job_pod("a")), 0, **report)
    story.act()
    assert story.condition("Protected") == ("False", reason)


def test_another_container_that_fails_the_pod_is_a_failure():
    story, a = started(job_pod("a", containers=TWO), container="trainer")
    story.exit(a, 0)
    story.act()
    assert story.condition("Protected") == ("Unknown", "Finishing")
    story.exit(a, 1, ended=True, container=1)
    assert told(story.act())["TrainerFailed"] == "container helper in pod a exited with 1"
    story.start(job_pod("b", containers=TWO))
    story.act()
    assert story.status.restarts == 1


def test_a_helper_does_not_keep_a_crashed_trainers_pod_alive():
    story, a = started(job_pod("a", containers=TWO))
    story.exit(a, 1)
    actions = story.act()
    assert (patched(actions, "activeDeadlineSeconds"), deleted(actions)) == ({"a"}, {})


def test_a_rank_that_fails_after_its_peers_have_succeeded_fails_the_job():
    story, a, b = started(job_pod("a"), job_pod("b"))
    story.exit(a, 0, ended=True)
    story.act()
    story.exit(b, 1, ended=True)
    assert patched(story.act(), "backoffLimit") == {"train"}
    assert story.condition("Stalled") == ("True", "CannotRestart")
    assert "after its peers had succeeded" in story.message("Stalled")


def test_a_trainer_that_its_sidecar_refuses_is_not_tried_again():
    story, a = started(job_pod("a"))
    story.exit(a, 1, refusal="separate runs cannot share a store")
    assert patched(story.act(), "backoffLimit") == {"train"}
    assert story.message("Stalled") == "separate runs cannot share a store"


def test_two_runs_on_one_store_are_reported():
    story, _, b = started(job_pod("a"), job_pod("b"))
    story.hear(b, rank=0)
    story.act()
    assert story.condition("Protected") == ("False", "SeparateRuns")


def crash_at_once(story, times, **report):
    """Returns the seconds that the operator held the pods back for, in all."""
    began = story.now
    for number in range(times):
        while Pod(pod := story.start(job_pod(f"pod-{number}"))).gated:
            story.remove(pod)
        story.act()
        story.exit(pod, 1)
        story.act()
        story.exit(pod, 1, **report)
        story.act()
    return (story.now - began).total_seconds()


def test_a_workload_that_never_checkpoints_fails_soon_even_on_a_store_that_has_some():
    story, earlier = started(job_pod("earlier", labels={"deltadeck.io/group": "earlier"}))
    story.exit(earlier, 0, ended=True)
    story.act()
    assert crash_at_once(story, 4, step=None) < 40
    assert "maxRestartsBeforeCheckpoint" in story.message("Stalled")


def test_a_store_that_is_down_spends_no_such_budget():
    story = Story(recovery={"maxRestartsWithoutProgress": 4})
    crash_at_once(story, 6, probe_error="connection refused")
    assert story.condition("Stalled") == ("True", "NoProgress")
    assert "while the store was failing" in story.message("Protected")
