"""When to merge: one Job at a time for each resource, and a last one when training ends."""

from datetime import UTC, datetime, timedelta

import msgspec

from deltadeck.reports import MergeReport
from deltadeck.units import format_size
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Announce, Create, Delete
from deltadeck_operator.api.fields import seconds
from deltadeck_operator.api.jobs import ending_of, succeeded, suspended
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.status import Status, stalled
from deltadeck_operator.controller.figures import note_store
from deltadeck_operator.recovery.budget import backoff, given_up
from deltadeck_operator.specs.containers import Image, note_identity
from deltadeck_operator.specs.merge_job import Reason, merge_job, number_of, settings_digest

_JOBS_KEPT = 3
# With no pod for this long after a failure, we take it that none is coming.
_ABANDONED_AFTER = timedelta(seconds=30)
_REPORTED_AFTER = timedelta(seconds=30)
_BLIND_INTERVAL = timedelta(minutes=10)


def just_ended(jobs: list[Manifest], status: Status) -> Manifest | None:
    """The merge Job whose ending the status does not have yet."""
    ended = [job for job in jobs if number_of(job) > status.merge.finished and ending_of(job)]
    return max(ended, key=number_of, default=None)


def reports_of(pods: list[Pod]) -> list[MergeReport]:
    """The termination messages of merge pods, oldest first."""
    reports = []
    for pod in sorted(pods, key=lambda pod: pod.created):
        for container in dig(pod.body, "status", "containerStatuses") or []:
            if ending := dig(container, "state", "terminated"):
                try:
                    reports.append(msgspec.json.decode(ending.get("message", ""), type=MergeReport))
                except msgspec.DecodeError:
                    how = f"{ending.get('reason')}, exit code {ending.get('exitCode')}"
                    reports.append(MergeReport(error=f"pod {pod.name} left no report ({how})"))
    return reports


def absorb_merge(observed: Observed, status: Status) -> list[Action]:
    """Takes a merge's ending into `status`, and returns the event that tells of it."""
    job = just_ended(observed.merge_jobs, status)
    if job is None:
        return []
    record, name = status.merge, job["metadata"]["name"]
    record.waiting_since = None
    record.finished, record.finished_at = number_of(job), observed.now
    if not succeeded(job):
        errors = [report.error for report in observed.merge_reports if report.error]
        record.failures += 1
        record.error = errors[-1] if errors else ending_of(job).get("message", "it failed")
        return [Announce("MergeFailed", f"Job {name} failed: {record.error}", warning=True)]
    reports = [report for report in observed.merge_reports if not report.error]
    for report in reports:
        note_store(status, report)
    record.failures, record.error, record.pending_bytes = 0, None, 0
    later = [report.collect_after for report in reports if report.collect_after]
    record.collect_after = datetime.fromtimestamp(min(later), UTC) if later else None
    final = dig(job, "metadata", "annotations", names.MERGE_REASON) == Reason.FINAL
    started = datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    if final and not (status.recovery.since and status.recovery.since > started):
        record.owed = False
    written = format_size(sum(report.written_bytes for report in reports))
    deleted = sum(report.deleted_objects for report in reports)
    return [Announce("Merged", f"Job {name} wrote {written} and deleted {deleted} objects")]


def plan_merges(observed: Observed, status: Status, image: Image) -> list[Action]:
    record = status.merge
    members = [pod for pod in observed.pods if pod.uid in status.recovery.members]
    if members:
        note_identity(record, members[0])
    if observed.store.last_step is not None:
        record.pending_bytes = observed.store.merge_bytes
    blind = _blind(observed, members)
    record.blind_since = (record.blind_since or observed.now) if blind else None
    jobs = sorted(observed.merge_jobs, key=number_of)
    actions: list[Action] = [
        Delete("jobs", job["metadata"]["name"], job["metadata"]["uid"])
        for job in jobs[:-_JOBS_KEPT]
        if ending_of(job) and "deletionTimestamp" not in job["metadata"]
    ]
    job = _unfinished(observed)
    reason = None if job else _reason(observed, status)
    if reason:
        actions.append(Create("jobs", merge_job(observed, status, image, reason)))
    waiting = reason or (job and not dig(job, "status", "ready"))
    record.waiting_since = (record.waiting_since or observed.now) if waiting else None
    # A Job's pods cannot be changed, so new settings reach one that is stuck only in its successor.
    if job and waiting and _waited(record.waiting_since, observed):
        metadata = job["metadata"]
        outdated = metadata["annotations"].get(names.SPEC_DIGEST) != settings_digest(observed)
        if outdated and "deletionTimestamp" not in metadata:
            actions.append(Delete("jobs", metadata["name"], metadata["uid"]))
    return actions


def obstacle(observed: Observed, status: Status) -> tuple[str, str] | None:
    """The reason and the message for why merges do not start, if they do not."""
    record, job = status.merge, _unfinished(observed)
    if not _waited(record.waiting_since, observed):
        if not _waited(record.blind_since, observed):
            return None
        message = "rank 0's sidecar does not answer, so merges run every ten minutes, due or not"
        return "SidecarUnreachable", message
    if job is None:
        return "MergeBlocked", "the merge's Job cannot be created; see the event ActionRefused"
    name = job["metadata"]["name"]
    if suspended(job):
        cause = "is suspended; if a queue holds it, name one in merge.labels"
    elif dig(job, "status", "active"):
        cause = "has a pod that does not start; see that pod's events"
    else:
        cause = "has no pod; its events say what refuses one, such as a quota"
    return "MergeBlocked", f"Job {name} {cause}"


def _unfinished(observed: Observed) -> Manifest | None:
    return next((job for job in observed.merge_jobs if not ending_of(job)), None)


def _waited(since: datetime | None, observed: Observed) -> bool:
    return since is not None and observed.now >= since + _REPORTED_AFTER


def _blind(observed: Observed, members: list[Pod]) -> bool:
    """Whether rank 0 may be training in a pod whose sidecar does not answer."""
    silent = any(pod.running_since and pod.uid not in observed.replies for pod in members)
    return silent and not any(lane.rank == 0 for pod in members for lane in observed.lanes(pod))


def _reason(observed: Observed, status: Status) -> Reason | None:
    record, now = status.merge, observed.now
    last = record.finished_at or datetime.min.replace(tzinfo=UTC)
    if record.pod is None or (record.failures and now < last + backoff(record.failures - 1, 3600)):
        return None
    if _training_ended(observed, status):
        if record.owed and (status.last_step is not None or status.recovery.completed):
            return Reason.FINAL
    elif now < last + timedelta(seconds=seconds(observed.resource.spec.merge.min_interval)):
        return None
    # What a sidecar said of a checkpoint older than the last merge may no longer hold.
    elif (
        observed.store.merge_due
        and (record.failures or (observed.store.last_time or 0) > last.timestamp())
    ) or (record.blind_since and now >= max(last, record.blind_since) + _BLIND_INTERVAL):
        return Reason.DUE
    if record.collect_after and now >= record.collect_after and not stalled(status):
        return Reason.COLLECT
    return None


def _training_ended(observed: Observed, status: Status) -> bool:
    held_for_good = given_up(observed.resource.spec.recovery, status)
    if any(pod.live and not (pod.gated and held_for_good) for pod in observed.pods):
        return False
    record = status.recovery
    return (
        not (record.cause and record.failed_at)
        or observed.now > record.failed_at + _ABANDONED_AFTER
    )
