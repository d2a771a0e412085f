import msgspec
import pytest

from deltadeck.reports import CheckpointSummary, Directives
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Announce, Patch
from deltadeck_operator.controller.plan import refusal
from tests.operator.objects import START, Story, job_pod, told


@pytest.fixture
def story():
    story = Story()
    story.start(job_pod("a"))
    return story


def protected(story):
    story.act()
    return story.condition("Protected")


def test_a_resource_without_pods_is_ready_and_protects_nothing():
    story = Story()
    assert not story.act()
    assert story.condition("Ready") == ("True", "Accepted")
    assert story.condition("Protected") == ("False", "NoPods")


def test_a_pod_has_time_to_attach_and_then_the_cause_is_named(story):
    assert protected(story) == ("Unknown", "Starting")
    story.wait(301)
    assert protected(story) == ("False", "SidecarUnreachable")
    story.hear(story.pods[0], attached=False)
    assert protected(story) == ("False", "NoTrainer")


def test_checkpoints_are_overdue_after_three_intervals_and_it_is_said_once(story):
    story.wait(5)
    story.hear(story.pods[0], step=5, interval_seconds=60)
    story.wait(3 * 60 + 30)
    assert protected(story) == ("True", "Checkpointing")
    story.wait(1)
    (event,) = story.act(Announce)
    assert (event.reason, event.warning) == ("Overdue", True)
    before = story.status
    story.wait(60)
    assert not story.act()
    assert story.status == before


@pytest.mark.parametrize("report", [{"error": "denied"}, {"store": {"error": "denied"}}])
def test_a_store_that_refuses_is_quoted(story, report):
    story.hear(story.pods[0], step=5, **report)
    assert story.act(Announce) == [Announce("CheckpointsFailing", "pod a: denied", warning=True)]


def test_a_rollback_lowers_the_step_and_a_stale_sidecar_does_not_raise_it(story):
    story.hear(story.pods[0], step=100)
    stale = dict(story.replies)
    story.act()
    story.wait(10)
    story.hear(story.pods[0], step=40)
    story.act()
    story.replies = stale
    story.act()
    assert story.status.last_step == 40


def test_changed_directives_are_sent_to_running_pods(story):
    assert not story.act(Patch)
    story.change(every=50, suspend=True)
    story.resource.metadata["annotations"] = {names.SAVE: 'say "now"'}
    (patch,) = story.act(Patch)
    sent = patch.changes["metadata"]["annotations"][names.DIRECTIVES]
    assert msgspec.json.decode(sent, type=Directives) == Directives("50", True, 'say "now"')
    assert story.condition("Protected") == ("False", "Suspended")


def test_a_spec_that_cannot_be_read_is_not_ready_and_keeps_its_step():
    body = {"metadata": {"generation": 2}, "status": {"lastStep": 7}}
    status = refusal(body, "every is wrong", START)
    assert [(c.type, c.status, c.message) for c in status.conditions] == [
        ("Ready", "False", "every is wrong")
    ]
    assert status.last_step == 7


def test_the_status_shows_checkpoints_and_costs_and_the_arena_that_would_not_block(story):
    listed = {"checkpoints": [CheckpointSummary(5, 1e9, ["prod"])], "stored_bytes": 1234}
    costs = {"attached_seconds": 200, "stall_seconds": 3, "wanted_arena_bytes": 700 * 2**20}
    story.hear(story.pods[0], 5, listed, **costs)
    assert "sidecar.arena to 1024Mi" in told(story.act())["ArenaTooSmall"]
    status = story.status
    assert (status.checkpoints[0].tags, status.stored_bytes) == (["prod"], 1234)
    assert (status.stalled_percent, status.needed_arena) == (1.5, "1024Mi")
    assert not told(story.act())

    story.change(sidecar={"arena": "1Gi"})
    story.remove(*story.pods)
    story.hear(story.start(job_pod("b")), 6, attached_seconds=1)
    story.act()
    assert story.status.needed_arena is None


def test_the_merges_bound_reaches_the_sidecar(story):
    story.change(merge={"bound": 3})
    (patch,) = story.act(Patch)
    assert '"bound":3' in patch.changes["metadata"]["annotations"][names.DIRECTIVES]
