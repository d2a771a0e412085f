"""What to do to a workload's pods, given its record: stop the retired, and let the new start."""

from deltadeck_operator.api import names, workloads
from deltadeck_operator.api.actions import Action, Delete, Patch
from deltadeck_operator.api.jobs import ending_of
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.status import Status
from deltadeck_operator.recovery.budget import given_up, must_wait
from deltadeck_operator.recovery.tracking import pods_of_workload

_JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
# After a crash the survivors cannot agree on a step to save, and may hang in a collective.
_HUNG_GRACE_SECONDS = 5


def heal(observed: Observed, status: Status) -> list[Action]:
    limits, record = observed.resource.spec.recovery, status.recovery
    pods = [pod for pod in pods_of_workload(observed, status) if not pod.gone]
    retired = [pod for pod in pods if pod.uid in record.retired]
    for_good = given_up(limits, status) is not None
    actions: list[Action] = []
    if for_good:
        actions += _fail_jobs(pods, observed, status)
    else:
        actions += [
            _forgive(p) for p in retired if _tracked(p) and _forgivable(p, observed, status)
        ]
    for pod in pods:
        if pod.abandoned(observed.now, pod.uid in observed.replies):
            # Should the node return, the store's timelines keep its trainer from doing harm.
            actions += [_forgive(pod)] if _tracked(pod) else []
            actions.append(Delete("pods", pod.name, pod.uid, grace_seconds=0))
    for pod in retired:
        if pod.live and not pod.deleting:
            actions += _stop(pod, record.orderly, for_good)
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


def _forgivable(pod: Pod, observed: Observed, status: Status) -> bool:
    """A Job with rules of its own sees every failure but those that we cause."""
    if status.recovery.cause is None:
        return pod.live
    if workloads.restarts_its_own_group(pod):
        return False
    ours = workloads.on_our_budget(pod, observed.job_of(pod))
    return ours or not (pod.crash or pod.deleting or not pod.live)


def _forgive(pod: Pod) -> Action:
    """Keeps a Job from counting this pod, as its controller does for the pods that it stops.

    Each counted failure doubles the Job's wait before it replaces a pod, up to ten minutes,
    however much progress was made in between. A `podFailurePolicy` does not prevent that.
    """
    changes = {"metadata": {"$deleteFromPrimitiveList/finalizers": [_JOB_FINALIZER]}}
    return Patch("pods", pod.name, pod.uid, changes)


def _fail_jobs(pods: list[Pod], observed: Observed, status: Status) -> list[Action]:
    """A Job that fails deletes its running pods, and their logs. So this waits for them to end."""
    if any(pod.live and not pod.gated for pod in pods):
        return []
    owners = {pod.owner.get("uid") for pod in pods if not workloads.restarts_its_own_group(pod)}
    owners.add(status.recovery.workload.split("/")[2])
    actions: list[Action] = []
    for uid, job in observed.jobs.items():
        if uid not in owners or ending_of(job):
            continue
        if job["spec"].get("backoffLimit") != 0:
            actions.append(
                Patch("jobs", job["metadata"]["name"], uid, {"spec": {"backoffLimit": 0}})
            )
        # The Job needs a failure to count, and every earlier one may have been forgiven.
        held = [p for p in pods if p.gated and p.owner.get("uid") == uid and not p.deleting]
        actions += [Delete("pods", pod.name, pod.uid) for pod in held]
    return actions


def _stop(pod: Pod, orderly: bool, for_good: bool) -> list[Action]:
    """Deletes a retired pod. One that has crashed and will not start again stays, for its log."""
    if pod.crash and not pod.restarts_containers:
        return _expire(pod) if pod.runs_a_container else []
    if for_good and pod.crash and pod.spec.get("restartPolicy") == "OnFailure":
        return _expire(pod)
    return [Delete("pods", pod.name, pod.uid, None if orderly else _HUNG_GRACE_SECONDS)]


def _expire(pod: Pod) -> list[Action]:
    """Has the kubelet stop the containers and fail the pod, which unlike a deletion keeps logs."""
    deadline = {"activeDeadlineSeconds": 1}
    done = deadline.items() <= pod.spec.items()
    return [] if done else [Patch("pods", pod.name, pod.uid, {"spec": deadline})]


def _clear_old_failures(retired: list[Pod], observed: Observed) -> list[Action]:
    """A Job keeps every failed pod. We keep those of its last failure."""
    earlier = observed.resource.status.recovery.retired
    if not any(pod.crash for pod in retired if pod.uid not in earlier):
        return []
    return [
        Delete("pods", pod.name, pod.uid)
        for pod in retired
        if pod.uid in earlier and workloads.on_our_budget(pod, observed.job_of(pod))
        if not (pod.live or pod.deleting)
    ]
