"""Follows a workload's pods from one attempt to the next.

The pods of the current attempt are its *members*. When one fails, all are *retired* together, so
that peers which crash in sympathy are no further failures. The restart is counted when the first
new member arrives, so that a workload which its user deletes counts none.
"""

from deltadeck_operator.api import workloads
from deltadeck_operator.api.actions import Action, Announce
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.status import RecoveryStatus, Status
from deltadeck_operator.recovery.budget import spent_limit
from deltadeck_operator.recovery.failures import Failure, Way, failure_of


def pods_of_workload(observed: Observed, status: Status) -> list[Pod]:
    return [p for p in observed.pods if p.injected and p.workload == status.recovery.workload]


def track(observed: Observed, status: Status) -> list[Action]:
    """Brings `status` up to date with the pods, and returns the events that tell of it."""
    _follow_workload(observed, status)
    record = status.recovery
    pods = {pod.uid: pod for pod in pods_of_workload(observed, status)}
    record.retired = [uid for uid in record.retired if uid in pods]
    if status.last_step != record.failed_step:
        record.failures_without_progress = 0
    events = _admit_members(list(pods.values()), status)
    failures = _find_failures(pods, observed, record)
    if failures:
        events += _record_failure(failures, pods, observed, status)
    return events


def _follow_workload(observed: Observed, status: Status) -> None:
    record = status.recovery
    # Pods that ended before the newest one that we know of are history, whoever owns them.
    current = [
        pod
        for pod in observed.pods
        if pod.injected and not pod.gone
        if pod.live or record.since is None or pod.created > record.since
    ]
    if not current:
        return
    newest = max(current, key=lambda pod: (pod.live, pod.created))
    if newest.workload != record.workload:
        status.recovery = RecoveryStatus(workload=newest.workload)
        status.restarts = 0
    status.recovery.since = newest.created


def _admit_members(pods: list[Pod], status: Status) -> list[Action]:
    record = status.recovery
    known = {*record.members, *record.retired}
    new = [pod for pod in pods if not (pod.uid in known or pod.gated or pod.deleting)]
    if record.members or record.completed or record.failed_at:
        # A pod that has succeeded is news only if the whole run passed while we were away.
        missed = [
            p for p in new if record.cause and record.failed_at and p.created > record.failed_at
        ]
        new = [pod for pod in new if not pod.succeeded or pod in missed]
    if not new:
        return []
    record.members |= {pod.uid: "" for pod in new}
    record.completed = False
    status.merge.owed = True
    return _count_restart(status)


def _count_restart(status: Status) -> list[Action]:
    record = status.recovery
    cause, record.cause = record.cause, None
    if cause is None:
        return []
    status.restarts += 1
    workload = workloads.describe(record.workload)
    return [Announce("Restarted", f"Restart {status.restarts} of {workload}, after {cause}")]


def _find_failures(
    pods: dict[str, Pod], observed: Observed, record: RecoveryStatus
) -> dict[str, Failure]:
    """The members that have failed. Those that have ended for good stop being members."""
    failures = {}
    for uid, known_crash in list(record.members.items()):
        pod = pods.get(uid)
        if pod is None:
            failures[uid] = Failure(Way.LOST, "a pod disappeared")
        elif pod.succeeded or ended_on_purpose(pod):
            del record.members[uid]
            record.completed = pod.succeeded and not record.members
            if not pod.succeeded:
                record.retired.append(uid)
        elif failure := failure_of(pod, known_crash, observed):
            failures[uid] = failure
    return failures


def ended_on_purpose(pod: Pod) -> bool:
    """A bare pod that its user deleted, or gave a deadline."""
    expired = dig(pod.body, "status", "reason") == "DeadlineExceeded"
    return not pod.owner and (expired or (pod.deleting and not pod.disrupted))


def _record_failure(
    failures: dict[str, Failure], pods: dict[str, Pod], observed: Observed, status: Status
) -> list[Action]:
    record = status.recovery
    first = min(failures.values(), key=lambda failure: (failure.way.value, failure.time))
    events: list[Action] = []
    if record.cause is None:
        record.cause, record.orderly = first.description, first.way is Way.STOPPED
        record.failed_at, record.failed_step = observed.now, status.last_step
        record.failures_without_progress += 1
        events.append(Announce("TrainerFailed", first.description, warning=True))
    members = [pods[uid] for uid in record.members if uid in pods]
    limits = observed.resource.spec.recovery
    if len(record.members) == 1 and first.way is Way.CRASHED and _kubelet_restarts(members[0]):
        if not spent_limit(limits, status):
            record.members[members[0].uid] = members[0].crash_id
            return events + _count_restart(status)
    elif first.way is not Way.STALLED and any(map(workloads.restarts_its_own_group, members)):
        members = [pod for pod in members if pod.uid in failures]
    leaving = [pod.uid for pod in members]
    record.retired += leaving
    record.members = {u: c for u, c in record.members.items() if u in pods and u not in leaving}
    return events


def _kubelet_restarts(pod: Pod) -> bool:
    return pod.live and pod.spec.get("restartPolicy") != "Never"
