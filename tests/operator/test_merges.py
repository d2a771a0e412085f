import pytest

from deltadeck.reports import MergeReport
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Create, Delete
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.controller.merges import reports_of
from tests.operator.objects import START, Story, job_pod, told

DUE = {"merge_due": True}


def training(pod=None, **spec):
    story = Story(**spec)
    return story, story.start(pod or job_pod("a"))


def launch(story):
    """The merge Job that this pass starts, if any."""
    for action in story.act(Create):
        action.body["metadata"] |= {"uid": "uid", "creationTimestamp": story.now.isoformat()}
        story.jobs.append(action.body)
        return action.body
    return None


def end(story, job, condition="Complete", **report):
    story.wait(1)
    job["status"] = {"conditions": [{"type": condition, "status": "True"}]}
    story.reports = [MergeReport(**report)]


def reason(job):
    return job["metadata"]["annotations"][names.MERGE_REASON]


def command(job):
    return job["spec"]["template"]["spec"]["containers"][0]["command"]


def test_merges_start_when_due_and_one_at_a_time():
    story, pod = training()
    story.hear(pod, step=1)
    assert not launch(story)
    story.hear(pod, step=2, store=DUE)
    job = launch(story)
    story.wait(600)
    story.hear(pod, step=3, store=DUE)
    assert not launch(story)

    end(story, job)
    assert not launch(story)
    story.wait(60)
    assert not launch(story), "the sidecar spoke before the merge ended"
    story.hear(pod, step=4, store=DUE)
    assert launch(story)["metadata"]["name"] != job["metadata"]["name"]


def test_an_operator_that_forgot_its_job_asks_for_the_same_one():
    story, pod = training()
    story.hear(pod, step=1, store=DUE)
    assert story.act(Create) == story.act(Create) != []


def test_failed_merges_wait_longer_each_time_and_old_jobs_are_removed():
    story, pod = training(merge={"minInterval": "1s"})
    story.hear(pod, step=1, store=DUE)
    job = launch(story)
    for wait in (10, 20, 40):
        end(story, job, "Failed", error="no such bucket")
        assert not launch(story)
        story.wait(wait - 1)
        assert not launch(story)
        story.wait(1)
        job = launch(story)
    assert story.status.merge.error == "no such bucket"
    assert story.condition("Merged") == ("False", "MergeFailed")
    assert [action.name for action in story.act(Delete)] == [story.jobs[0]["metadata"]["name"]]


def test_a_last_merge_reports_the_last_step_and_another_collects_after_the_grace_period():
    story, pod = training()
    story.act()
    story.exit(pod, 0)
    assert not launch(story), "the sidecar is still uploading"
    story.exit(pod, 0, ended=True)
    final = launch(story)
    now = story.now.timestamp()
    end(story, final, last_step=99, last_time=now, collect_after=now + 600)
    assert not launch(story)
    assert (reason(final), story.status.last_step) == ("final", 99)

    story.wait(600)
    collector = launch(story)
    assert reason(collector) == "collect"
    end(story, collector)
    story.wait(86400)
    assert not launch(story)


def test_a_restart_is_not_the_end_of_training():
    story, pod = training()
    story.hear(pod, step=1)
    story.act()
    story.exit(pod, 1, ended=True)
    assert not launch(story)
    story.wait(31)
    assert reason(launch(story)) == "final"


@pytest.mark.parametrize(("gibibytes", "pods"), [(0, 1), (8, 1), (17, 3), (1000, 8)])
def test_a_merge_gets_pods_for_its_size(gibibytes, pods):
    story, pod = training()
    story.hear(pod, step=1, store=DUE | {"merge_bytes": gibibytes * 2**30})
    job = launch(story)
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == pods
    assert (f"--workers={pods}" in command(job)) is (pods > 1)


def test_a_merge_has_the_trainers_identity_and_the_resources_retention():
    spec = {"serviceAccountName": "trainer", "securityContext": {"runAsUser": 7, "fsGroup": 8}}
    story, pod = training(job_pod("a", **spec), retention={"keepLast": 2, "keepFor": "1d"})
    story.hear(pod, step=1, store=DUE)
    job = launch(story)
    template = job["spec"]["template"]
    assert spec.items() <= template["spec"].items()
    assert names.CHECKPOINT not in template["metadata"]["labels"]
    assert [word for word in command(job) if "keep" in word] == ["--keep-last=2", "--keep-for=1d"]


def test_nothing_is_collected_while_restarts_bring_no_progress():
    story, pod = training()
    story.hear(pod, step=1, store=DUE)
    story.status.recovery.workload = Pod(pod).workload
    story.status.recovery.failed_step, story.status.recovery.failures_without_progress = 1, 3
    assert "--no-collect" in command(launch(story))


def test_a_merge_that_left_no_report_is_explained_without_its_log():
    ending = {"state": {"terminated": {"reason": "OOMKilled", "exitCode": 137, "message": "a log"}}}
    body = {"metadata": {"name": "m", "creationTimestamp": START.isoformat()}}
    pod = Pod(body | {"status": {"containerStatuses": [ending]}})
    assert reports_of([pod]) == [
        MergeReport(error="pod m left no report (OOMKilled, exit code 137)")
    ]


def test_a_merge_takes_its_settings_and_its_keys_by_reference():
    settings = {
        "labels": {"queue": "batch", names.CHECKPOINT: "run"},
        "nodeSelector": {"pool": "cpu"},
        "tolerations": [],
        "envFrom": [{"secretRef": {"name": "keys"}}],
        "mounts": [{"mountPath": "/var/run/store", "tokenAudience": "sts"}],
        "resources": {"limits": {"memory": "512Mi"}},
    }
    trainer = {"name": "trainer", "env": [{"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter2"}]}
    pod = job_pod("a", containers=[trainer], tolerations=[{"key": "gpu"}])
    pod["metadata"]["labels"]["azure.workload.identity/use"] = "true"
    story, pod = training(pod, merge=settings, retention={"keepBest": 3, "by": "$(auc)"})
    story.hear(pod, step=1, store=DUE)
    job = launch(story)
    template = job["spec"]["template"]
    assert job["metadata"]["labels"] == {"queue": "batch", names.MERGE: "run"}
    assert template["metadata"]["labels"].keys() == {
        "queue",
        names.MERGE,
        "azure.workload.identity/use",
    }
    assert (template["spec"]["nodeSelector"], template["spec"]["tolerations"]) == (
        {"pool": "cpu"},
        [],
    )
    assert template["spec"]["containers"][0]["envFrom"] == settings["envFrom"]
    assert "sts" in str(template["spec"]["volumes"])
    assert {"--memory=256Mi", "--keep-best=3", "--by=$$(auc)"} <= set(command(job))
    assert "hunter2" not in story.status.model_dump_json() + str(job)


@pytest.mark.parametrize(
    ("spec", "status", "cause"),
    [({"suspend": True}, {}, "is suspended"), ({}, {}, "no pod"), ({}, {"active": 1}, "not start")],
)
def test_a_merge_that_cannot_start_is_reported_and_made_again_with_new_settings(
    spec, status, cause
):
    story, pod = training()
    story.hear(pod, step=1, store=DUE)
    job = launch(story)
    job["spec"] |= spec
    job["status"] = status
    story.wait(30)
    assert cause in told(story.act())["MergeBlocked"]
    assert not story.act(Delete)
    story.change(merge={"labels": {"queue": "batch"}})
    assert [action.kind for action in story.act(Delete)] == ["jobs"]
    job["status"] = {"active": 1, "ready": 1}
    assert not story.act(Delete)
    assert story.condition("Merged") == ("Unknown", "NoMergeYet")


def test_a_merge_whose_job_is_refused_is_reported():
    story, pod = training()
    story.hear(pod, step=1, store=DUE)
    story.act()
    story.wait(30)
    assert "cannot be created" in told(story.act())["MergeBlocked"]


def test_merges_run_by_the_clock_while_the_sidecar_is_unreachable():
    story, _ = training()
    story.act()
    story.wait(30)
    assert not launch(story)
    assert story.condition("Merged") == ("False", "SidecarUnreachable")
    story.wait(570)
    assert launch(story)
