"""Tells whether a training pod has failed, and how."""

from dataclasses import dataclass
from enum import Enum, auto

from deltadeck_operator.api.fields import seconds
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig


class Way(Enum):
    """In the order of blame: a stopped pod makes its peers crash, and a crashed one stalls them."""

    STOPPED = auto()
    """It was asked to stop, so every rank gets to save."""
    LOST = auto()
    CRASHED = auto()
    STALLED = auto()


@dataclass(frozen=True)
class Failure:
    way: Way
    description: str
    time: str = ""
    """When the container ended, as the kubelet writes it."""


def failure_of(pod: Pod, known_crash: str, observed: Observed) -> Failure | None:
    """`known_crash` is the last crash of this pod that has been dealt with."""
    if pod.abandoned(observed.now, pod.uid in observed.replies):
        return Failure(Way.LOST, f"pod {pod.name} was lost with node {pod.spec.get('nodeName')}")
    if pod.disrupted and (pod.deleting or not pod.live):
        return Failure(Way.STOPPED, f"pod {pod.name} was evicted")
    if pod.deleting:
        return Failure(Way.STOPPED, f"pod {pod.name} was deleted")
    if pod.crash and pod.crash_id != known_crash:
        how = f"exited with {pod.crash['exitCode']}"
        if pod.crash.get("reason") == "OOMKilled":
            how = "ran out of memory"
        ended = pod.crash.get("finishedAt") or ""
        return Failure(Way.CRASHED, f"the trainer in pod {pod.name} {how}", ended)
    if pod.phase == "Failed":
        reason = dig(pod.body, "status", "reason") or "a container failed"
        return Failure(Way.CRASHED, f"pod {pod.name} failed: {reason}")
    timeout = observed.resource.spec.recovery.stall_timeout
    if timeout and any(lane.idle_seconds > seconds(timeout) for lane in observed.lanes(pod)):
        return Failure(Way.STALLED, f"the trainer in pod {pod.name} took no step for {timeout}")
    return None
