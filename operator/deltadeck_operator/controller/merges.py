"""When to merge: one Job at a time for each resource, and a last one when training ends."""

from datetime import UTC, datetime, timedelta

import msgspec

from deltadeck.reports import MergeReport
from deltadeck.units import format_size
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Announce, Create, Delete
from deltadeck_operator.api.fields import seconds
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.status import Status, stalled
from deltadeck_operator.recovery.budget import backoff, spent_limit
from deltadeck_operator.specs.containers import Image
from deltadeck_operator.specs.merge_job import (
    Reason,
    ending_of,
    identity_of,
    merge_job,
    number_of,
    succeeded,
)

_JOBS_KEPT = 3
# With no pod for this long after a failure, we take it that none is coming.
_ABANDONED_AFTER = timedelta(seconds=30)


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
                message = ending.get("message", "")
                try:
                    reports.append(msgspec.json.decode(message, type=MergeReport))
                except msgspec.DecodeError:  # It was killed first: this is the end of its log.
                    last_line = "".join(message.strip().splitlines()[-1:])[:500]
                    reports.append(MergeReport(error=f"{ending.get('reason')} {last_line}".strip()))
    return reports


def note_checkpoint(status: Status, step: int | None, time: float | None) -> None:
    """By time, not by step: after a rollback the newest checkpoint has a lower step."""
    if step is not None and time is not None:
        taken = datetime.fromtimestamp(time, UTC)
        if status.last_checkpoint_time is None or taken >= status.last_checkpoint_time:
            status.last_step, status.last_checkpoint_time = step, taken


def absorb_merge(observed: Observed, status: Status) -> list[Action]:
    """Takes a merge's ending into `status`, and returns the event that tells of it."""
    job = just_ended(observed.merge_jobs, status)
    if job is None:
        return []
    record, name = status.merge, job["metadata"]["name"]
    record.finished, record.finished_at = number_of(job), observed.now
    if not succeeded(job):
        errors = [report.error for report in observed.merge_reports if report.error]
        record.failures += 1
        record.error = errors[-1] if errors else ending_of(job).get("message", "it failed")
        return [Announce("MergeFailed", f"Job {name} failed: {record.error}", warning=True)]
    reports = [report for report in observed.merge_reports if not report.error]
    for report in reports:
        note_checkpoint(status, report.last_step, report.last_time)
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
        record.pod = identity_of(members[0])
    if observed.store.last_step is not None:
        record.pending_bytes = observed.store.merge_bytes
    jobs = sorted(observed.merge_jobs, key=number_of)
    actions: list[Action] = [
        Delete("jobs", job["metadata"]["name"], job["metadata"]["uid"])
        for job in jobs[:-_JOBS_KEPT]
        if ending_of(job) and "deletionTimestamp" not in job["metadata"]
    ]
    if all(map(ending_of, jobs)) and (reason := _reason(observed, status)):
        actions.append(Create("jobs", merge_job(observed.resource, status, image, reason)))
    return actions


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
    elif observed.store.merge_due and (
        record.failures or (observed.store.last_time or 0) > last.timestamp()
    ):
        return Reason.DUE
    if record.collect_after and now >= record.collect_after and not stalled(status):
        return Reason.COLLECT
    return None


def _training_ended(observed: Observed, status: Status) -> bool:
    held_for_good = spent_limit(observed.resource.spec.recovery, status)
    if any(pod.live and not (pod.gated and held_for_good) for pod in observed.pods):
        return False
    record = status.recovery
    return (
        not (record.cause and record.failed_at)
        or observed.now > record.failed_at + _ABANDONED_AFTER
    )
