"""The resource's conditions. Messages hold no ages, or the status would change at every pass."""

from datetime import datetime, timedelta
from typing import Literal

from deltadeck_operator.api import names, workloads
from deltadeck_operator.api.actions import Action, Announce
from deltadeck_operator.api.fields import seconds
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.status import Condition, Status, stalled
from deltadeck_operator.controller.merges import obstacle
from deltadeck_operator.recovery.budget import given_up
from deltadeck_operator.recovery.stops import lost_steps

Finding = tuple[Literal["True", "False", "Unknown"], str, str]

_UNKNOWN_INTERVAL_SECONDS = 600
# These follow from what the user did, or come with an event of their own.
_UNANNOUNCED = {
    "Ready": ("Accepted",),
    "Protected": ("NoPods", "Restarting", "Starting", "Finishing", "StepsLost"),
    "Stalled": ("Progressing",),
    "Merged": ("MergeFailed", "FinalMergePending", "Succeeded", "NoMergeYet"),
    "Serving": ("Available", "Unavailable"),
    "ServingCurrent": ("Current", "NoAnswer"),
}


def protected(observed: Observed, status: Status) -> Finding:
    spec, record = observed.resource.spec, status.recovery
    live = [pod for pod in observed.pods if pod.live]
    if unprotected := next((pod for pod in live if not pod.injected), None):
        message = f"pod {unprotected.name} got its label or was created without the webhook"
        return "False", "NoSidecar", f"{message}; create it again"
    if record.completed:
        return _ending(status)
    if error := _error(observed, live):
        return "False", "CheckpointsFailing", error
    if record.cause:
        cause = record.cause + (", while the store was failing" if record.store_blamed else "")
        return "False", "Restarting" if live else "NoPods", cause
    if spec.suspend:
        return "False", "Suspended", "spec.suspend is true"
    members = [pod for pod in live if pod.uid in record.members]
    if not members:
        return (
            "False",
            "NoPods",
            f"no pod runs with the label {names.CHECKPOINT}={observed.resource.name}",
        )
    if all(pod.trained for pod in members):
        return "Unknown", "Finishing", "the trainer has exited, and other containers have not"
    leaders = [
        pod.name
        for pod in members
        if any(lane.rank == 0 for lane in observed.lanes(pod))
        if not workloads.is_outgoing(pod, record.revision)
    ]
    if len(leaders) > 1:
        message = f"pods {leaders[0]} and {leaders[1]} train apart, and cannot share a store"
        return "False", "SeparateRuns", f"{message}; give each run a DeltaCheckpoint of its own"
    if not any(map(observed.lanes, members)):
        return _unattached(observed, members)
    return _freshness(observed, status, members)


def _ending(status: Status) -> Finding:
    """Pods that succeed prove nothing: their sidecars say whether the last step is stored."""
    stop = status.recovery.stop
    if stop and not stop.announced:
        return "Unknown", "Finishing", "the trainer has exited, and its sidecar has not"
    if stop and not stop.unreported:
        if stop.step is None:
            message = "the pods succeeded, but no trainer ever restored or stepped"
            return "False", "NoTrainer", f"{message}; check the program and spec.container"
        if lost := lost_steps(stop):
            return "False", "StepsLost", f"training {lost}"
    if status.last_step is None and not (stop and stop.saved_step):
        return "False", "NothingStored", "the pods succeeded, but no checkpoint is known"
    return "True", "Completed", "training has ended"


def _error(observed: Observed, pods: list[Pod]) -> str | None:
    for pod in pods:
        if reply := observed.replies.get(pod.uid):
            errors = [
                reply.refusal,
                reply.probe_error,
                reply.error,
                *(lane.error for lane in reply.lanes),
            ]
            if error := next(filter(None, errors), None):
                return f"pod {pod.name}: {error[:1000]}"
    return None


def _unattached(observed: Observed, members: list[Pod]) -> Finding:
    timeout = observed.resource.spec.recovery.attach_timeout
    pod = max(members, key=lambda pod: pod.running_since or pod.created)
    if observed.now < (pod.running_since or pod.created) + timedelta(seconds=seconds(timeout)):
        return "Unknown", "Starting", "waiting for a trainer to attach"
    if pod.running_since is None:
        containers = dig(pod.body, "status", "initContainerStatuses") or []
        hints = [dig(container, "state", "waiting", "message") for container in containers]
        hint = next(filter(None, hints), f"see kubectl describe pod {pod.name}")
        return "False", "NotStarted", f"pod {pod.name} has not started after {timeout}: {hint}"
    if pod.uid not in observed.replies:
        message = f"the operator gets no answer from the sidecar of pod {pod.name}"
        return "False", "SidecarUnreachable", f"{message}; check its log and network policies"
    message = f"no trainer has attached in pod {pod.name} after {timeout}"
    return "False", "NoTrainer", f"{message}; does its program open a deltadeck.Checkpointer?"


def _freshness(observed: Observed, status: Status, members: list[Pod]) -> Finding:
    lanes = [lane for pod in members for lane in observed.lanes(pod)]
    interval = max(lane.interval_seconds or _UNKNOWN_INTERVAL_SECONDS for lane in lanes)
    started = max(pod.running_since or pod.created for pod in members)
    since = max(started, status.last_checkpoint_time or started)
    # A pod has to load its data and restore before the first interval begins.
    startup = seconds(observed.resource.spec.recovery.attach_timeout) if since == started else 0
    if observed.now > since + timedelta(seconds=3 * interval + 30 + startup):
        newest = "none yet" if status.last_step is None else f"step {status.last_step}"
        return "False", "Overdue", f"three checkpoints in a row are missing; the newest is {newest}"
    if status.last_step is None:
        return "Unknown", "Starting", "waiting for the first checkpoint"
    return (
        "True",
        "Checkpointing",
        f"{workloads.describe(status.recovery.workload)} is checkpointing",
    )


def _stalled(observed: Observed, status: Status) -> Finding:
    if why := given_up(observed.resource.spec.recovery, status):
        return "True", "CannotRestart" if status.recovery.futile else "RestartsExhausted", why
    if stalled(status):
        message = "restarts bring no new checkpoint; they back off, and collection is paused"
        return "True", "NoProgress", message
    return "False", "Progressing", ""


def _merged(observed: Observed, status: Status) -> Finding:
    record = status.merge
    if found := obstacle(observed, status):
        return "False", *found
    if record.error:
        return "False", "MergeFailed", record.error
    if status.recovery.completed and record.owed:
        return "Unknown", "FinalMergePending", "training has ended, and its last merge has not"
    return ("True", "Succeeded", "") if record.finished else ("Unknown", "NoMergeYet", "")


def _serving(observed: Observed) -> Finding:
    name = f"{observed.resource.name}-embeddings"
    if dig(observed.serving.get("deployments"), "status", "availableReplicas"):
        return "True", "Available", f"Service {name} answers"
    if "deployments" not in observed.serving:
        return "False", "Unavailable", f"Deployment {name} is not created yet, or is not ours"
    return "False", "Unavailable", f"no pod of Deployment {name} has loaded a checkpoint"


def _serving_current(observed: Observed) -> Finding:
    servers = observed.servers
    if any(server.non_finite is not None for server in servers):
        message = "the newest checkpoint holds a NaN or an infinity, and is not served"
        return "False", "NotFinite", f"{message}; roll the run back with {names.ROLLBACK}"
    if any(server.failing for server in servers):
        return "False", "RefreshFailing", "a server cannot load what it should serve; see its log"
    if not any(server.step is not None for server in servers):
        return "Unknown", "NoAnswer", "no server answers with a checkpoint"
    return "True", "Current", "the servers follow the store"


def update_conditions(observed: Observed, status: Status) -> list[Action]:
    """Sets the conditions in `status`, and returns an event for each that has a new reason."""
    findings: dict[str, Finding] = {
        "Ready": ("True", "Accepted", "pods with the resource's label get the sidecar"),
        "Protected": protected(observed, status),
        "Stalled": _stalled(observed, status),
        "Merged": _merged(observed, status),
    }
    if observed.resource.spec.serving or observed.serving:
        findings["Serving"] = _serving(observed)
        findings["ServingCurrent"] = _serving_current(observed)
    before = {condition.type: condition for condition in status.conditions}
    status.conditions = [
        condition(kind, finding, before.get(kind), status.observed_generation, observed.now)
        for kind, finding in findings.items()
    ]
    return [
        Announce(new.reason, new.message, warning=new.type == "Stalled" or new.status == "False")
        for new in status.conditions
        if new.reason not in _UNANNOUNCED[new.type]
        if new.type not in before or before[new.type].reason != new.reason
    ]


def condition(
    kind: str, finding: Finding, before: Condition | None, generation: int | None, now: datetime
) -> Condition:
    value, reason, message = finding
    unchanged = before.last_transition_time if before and before.status == value else None
    return Condition(
        type=kind,
        status=value,
        reason=reason,
        message=message,
        last_transition_time=unchanged or now.replace(microsecond=0),
        observed_generation=generation,
    )
