"""Tells whether a training pod has failed, and how."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto

from deltadeck_operator.api import jobs, workloads
from deltadeck_operator.api.fields import seconds
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Crash, Pod, dig


class Way(Enum):
    """In the order of blame: a stopped pod makes its peers crash, and a crashed one stalls them."""

    INTENDED = auto()
    """Its workload was suspended, scaled, updated or deleted. That spends no restart."""
    STOPPED = auto()
    """It was asked to stop, so every rank gets to save."""
    LOST = auto()
    CRASHED = auto()
    STALLED = auto()


@dataclass(frozen=True)
class Failure:
    way: Way
    description: str
    crash: Crash | None = None

    @property
    def blame(self) -> tuple[int, float]:
        """Of several failures, the least by this caused the others."""
        ended = self.crash and self.crash.ended
        return self.way.value, ended.timestamp() if ended else 0


def failure_of(pod: Pod, known_crash: str, observed: Observed) -> Failure | None:
    """`known_crash` is the last crash of this pod that has been dealt with."""
    if _intended(pod, observed):
        return Failure(Way.INTENDED, f"pod {pod.name} was stopped")
    if pod.abandoned(observed.now, pod.uid in observed.replies):
        return Failure(Way.LOST, f"pod {pod.name} was lost with node {pod.spec.get('nodeName')}")
    if pod.disrupted and (pod.deleting or not pod.live):
        return Failure(Way.STOPPED, f"pod {pod.name} was evicted")
    if pod.deleting:
        return Failure(Way.STOPPED, f"pod {pod.name} was deleted")
    if (crash := pod.crash) and crash.id != known_crash:
        alone = len(pod.spec["containers"]) == 1
        who = "the trainer" if alone else f"container {crash.container}"
        how = "ran out of memory" if crash.out_of_memory else f"exited with {crash.code}"
        return Failure(Way.CRASHED, f"{who} in pod {pod.name} {how}", crash)
    if pod.phase == "Failed":
        reason = dig(pod.body, "status", "reason") or "a container failed"
        return Failure(Way.CRASHED, f"pod {pod.name} failed: {reason}")
    timeout = observed.resource.spec.recovery.stall_timeout
    idle = max((lane.idle_seconds for lane in observed.lanes(pod)), default=0)
    # A reply may be older than the container, and tell of the trainer that hung before this one.
    started = pod.running_since
    if timeout and started and min(idle, _age(started, observed)) > seconds(timeout):
        return Failure(Way.STALLED, f"the trainer in pod {pod.name} took no step for {timeout}")
    return None


def disappearance(observed: Observed) -> Failure:
    """What to make of a pod that went while the operator was away."""
    before = observed.resource.status.recovery
    kind, _, uid = before.workload.split("/")
    if kind == "Job" and before.since and _job_stopped(uid, before.since, observed):
        return Failure(Way.INTENDED, "a pod was stopped")
    return Failure(Way.LOST, "a pod disappeared")


def ended_on_purpose(pod: Pod) -> bool:
    """Whether this is a bare pod that its user deleted, or gave a deadline."""
    expired = dig(pod.body, "status", "reason") == "DeadlineExceeded"
    return not pod.owner and (expired or (pod.deleting and not pod.disrupted))


def _age(time: datetime, observed: Observed) -> float:
    return (observed.now - time).total_seconds()


def _intended(pod: Pod, observed: Observed) -> bool:
    if not workloads.in_job(pod):
        # Other owners scale, roll and suspend by deleting pods, and leave no mark that says so.
        lost = pod.abandoned(observed.now, pod.uid in observed.replies)
        return pod.deleting and not (pod.disrupted or lost)
    if pod.deleting:
        return _job_stopped(pod.owner["uid"], pod.created, observed)
    return jobs.suspended(observed.job_of(pod) or {})


def _job_stopped(uid: str, since: datetime, observed: Observed) -> bool:
    job = observed.jobs.get(uid)
    return job is None or "deletionTimestamp" in job["metadata"] or jobs.suspended_after(job, since)
