"""What to do to a workload's pods, given its record: stop the retired, and let the new start."""

from deltadeck_operator.api import names, workloads
from deltadeck_operator.api.actions import Action, Delete, Patch
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.status import Status
from deltadeck_operator.recovery.budget import must_wait, spent_limit
from deltadeck_operator.recovery.tracking import pods_of_workload

_JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
# After a crash the survivors cannot agree on a step to save, and may hang in a collective.
_HUNG_GRACE_SECONDS = 5


def heal(observed: Observed, status: Status) -> list[Action]:
    limits, record = observed.resource.spec.recovery, status.recovery
    pods = [pod for pod in pods_of_workload(observed, status) if not pod.gone]
    retired = [pod for pod in pods if pod.uid in record.retired]
    given_up = spent_limit(limits, status) is not None
    actions: list[Action] = []
    if given_up:
        actions += _fail_jobs([pod for pod in pods if pod.live or _tracked(pod)])
    else:
        actions += [_forgive(pod) for pod in retired if _tracked(pod) and _forgivable(pod)]
    for pod in pods:
        if pod.abandoned(observed.now, pod.uid in observed.replies):
            # Should the node return, the store's timelines keep its trainer from doing harm.
            actions += [_forgive(pod)] if _tracked(pod) else []
            actions.append(Delete("pods", pod.name, pod.uid, grace_seconds=0))
    actions += _stop(retired, status)
    actions += _clear_old_failures(retired, observed)
    if not must_wait(limits, status, record.workload, pods, observed.now):
        actions += release(observed.pods)
    return actions


def release(pods: list[Pod]) -> list[Action]:
    """Lifts our scheduling gates."""
    lifted = {"spec": {"schedulingGates": [{"name": names.GATE, "$patch": "delete"}]}}
    return [Patch("pods", p.name, p.uid, lifted) for p in pods if p.gated and not p.deleting]


def _tracked(pod: Pod) -> bool:
    return _JOB_FINALIZER in (dig(pod.body, "metadata", "finalizers") or [])


def _forgivable(pod: Pod) -> bool:
    """A Job with rules of its own sees every failure but those that we cause."""
    if workloads.restarts_its_own_group(pod):
        return False
    return workloads.on_our_budget(pod) or not (pod.crash or pod.deleting or not pod.live)


def _forgive(pod: Pod) -> Action:
    """Keeps a Job from counting this pod, as its controller does for the pods that it stops.

    Each counted failure doubles the Job's wait before it replaces a pod, up to ten minutes,
    however much progress was made in between. A `podFailurePolicy` does not prevent that.
    """
    changes = {"metadata": {"$deleteFromPrimitiveList/finalizers": [_JOB_FINALIZER]}}
    return Patch("pods", pod.name, pod.uid, changes)


def _fail_jobs(pods: list[Pod]) -> list[Action]:
    jobs = {pod.owner["uid"]: pod.owner["name"] for pod in pods if workloads.on_our_budget(pod)}
    return [Patch("jobs", name, uid, {"spec": {"backoffLimit": 0}}) for uid, name in jobs.items()]


def _stop(retired: list[Pod], status: Status) -> list[Action]:
    grace = None if status.recovery.orderly else _HUNG_GRACE_SECONDS
    actions: list[Action] = []
    for pod in retired:
        # A pod that is ending by itself stays, for its logs.
        ending = not pod.live or (pod.crash and pod.spec.get("restartPolicy") == "Never")
        left_to_launcher = pod.crash and workloads.restarts_its_own_group(pod)
        if not (pod.deleting or ending or left_to_launcher):
            actions.append(Delete("pods", pod.name, pod.uid, grace))
    return actions


def _clear_old_failures(retired: list[Pod], observed: Observed) -> list[Action]:
    """A Job keeps every failed pod. We keep those of its last failure."""
    earlier = observed.resource.status.recovery.retired
    if all(pod.uid in earlier for pod in retired):
        return []
    old = [pod for pod in retired if pod.uid in earlier and workloads.on_our_budget(pod)]
    return [Delete("pods", pod.name, pod.uid) for pod in old if not (pod.live or pod.deleting)]
