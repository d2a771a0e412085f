"""Restarts a group inside its pods: the trainers exit, and the kubelet starts them again.

Trainers that attached before `restarting_since` belong to the broken group. Their sidecars are
told by generation, so a request that comes late cannot end a trainer of the new group.
"""

from datetime import datetime, timedelta

from deltadeck_operator.api import workloads
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Crash, Pod
from deltadeck_operator.api.status import RecoveryStatus

EXIT_TIMEOUT = timedelta(seconds=30)
_TIME_RESOLUTION = timedelta(seconds=1)


def can_stay(pod: Pod, observed: Observed) -> bool:
    """A Job with rules of its own would count each container that we had exit as a failure."""
    counted = workloads.in_job(pod) and not workloads.on_our_budget(pod, observed.job_of(pod))
    ours_to_restart = not counted or workloads.restarts_its_own_group(pod)
    return pod.live and not pod.deleting and pod.restarts_containers and ours_to_restart


def broken_at(crash: Crash | None, now: datetime) -> datetime:
    """When a group broke. If the operator was away, it may have formed again since."""
    return min(crash.ended + _TIME_RESOLUTION, now) if crash and crash.ended else now


def in_sympathy(crash: Crash | None, since: datetime) -> bool:
    """Whether a crash belongs to the restart that is under way, and is no new failure."""
    if not (crash and crash.started and crash.ended):
        return True
    return crash.started <= since and crash.ended <= since + EXIT_TIMEOUT


def _of_broken_group(pod: Pod, observed: Observed, since: datetime) -> bool:
    attached = observed.attached_at(pod)
    return attached is not None and attached < since


def has_formed(members: list[Pod], observed: Observed, since: datetime) -> bool:
    """Whether the new group trains. Ranks attach together, so one speaks for all."""
    old = any(_of_broken_group(pod, observed, since) for pod in members)
    return not old and any(map(observed.lanes, members))


def overdue(members: list[Pod], observed: Observed, since: datetime) -> list[Pod]:
    """The pods whose old trainers have not exited in time, or whose sidecars cannot be asked."""
    if observed.now <= since + EXIT_TIMEOUT:
        return []
    return [
        pod
        for pod in members
        if pod.running_since and pod.running_since < since
        if pod.uid not in observed.replies or _of_broken_group(pod, observed, since)
        if not workloads.restarts_its_own_group(pod)
    ]


def exit_generation(pod: Pod, observed: Observed, record: RecoveryStatus) -> int:
    """The newest generation of this pod's trainers that has to exit now, or 0."""
    since = record.restarting_since
    if since is None or pod.uid not in record.members or workloads.restarts_its_own_group(pod):
        return 0
    if is_saving(observed, record) or not _of_broken_group(pod, observed, since):
        return 0
    return max(lane.generation for lane in observed.lanes(pod))


def is_saving(observed: Observed, record: RecoveryStatus) -> bool:
    """Whether a pod that was asked to stop still runs. It needs its peers for the last save."""
    return record.orderly and any(p.live and p.uid in record.retired for p in observed.pods)
