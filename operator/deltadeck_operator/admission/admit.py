"""What the webhooks decide about a new pod or Job. A `ConfigError` refuses it."""

from copy import deepcopy
from datetime import datetime

from deltadeck.errors import ConfigError
from deltadeck_operator.admission.inject import inject
from deltadeck_operator.api import names, workloads
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.recovery.budget import must_wait
from deltadeck_operator.specs.containers import Image

_DEFAULT_BACKOFF_LIMIT = 6
# Out of reach while the operator counts, and still an end if the operator is uninstalled.
_RAISED_BACKOFF_LIMIT = 10_000


def admit_pod(
    pod: Pod, resource: Resource | None, others: list[Pod], image: Image, token: str, now: datetime
) -> Manifest:
    """`others` are the pods that already carry the same label."""
    name = pod.labels[names.CHECKPOINT]
    if resource is None:
        raise ConfigError(
            f'the pod has the label {names.CHECKPOINT}={name}, but DeltaCheckpoint "{name}" does '
            "not exist in its namespace; create it, or remove the label"
        )
    workload = workloads.identify(pod, token)
    others = [other for other in others if other.injected]
    for other in others:
        if other.live and other.workload != workload:
            raise ConfigError(
                f'DeltaCheckpoint "{name}" is in use by {workloads.describe(other.workload)} '
                f"(pod {other.name}); wait for it to end, use another resource, or give pods "
                f"that train together the same {names.POD_GROUP} label"
            )
    admitted = inject(pod.body, resource, image, workload)
    free = pod.gated or pod.spec.get("nodeName") or workloads.restarts_its_own_group(pod)
    if not free and must_wait(resource.spec.recovery, resource.status, workload, others, now):
        admitted["spec"].setdefault("schedulingGates", []).append({"name": names.GATE})
    return admitted


def admit_job(job: Manifest) -> Manifest:
    """Needs no resource, so that the two can be applied in either order."""
    job = deepcopy(job)
    spec = job["spec"]
    # A replacement that started beside a stopping pod would restore before that one has saved.
    spec["podReplacementPolicy"] = "Failed"
    own_rules = (
        spec.get("backoffLimit", _DEFAULT_BACKOFF_LIMIT) != _DEFAULT_BACKOFF_LIMIT
        or "podFailurePolicy" in spec
        or "backoffLimitPerIndex" in spec
        or any(owner["kind"] == "JobSet" for owner in dig(job, "metadata", "ownerReferences") or [])
    )
    if not own_rules:
        spec["backoffLimit"] = _RAISED_BACKOFF_LIMIT
        spec["template"]["metadata"].setdefault("annotations", {})[names.BUDGET] = "recovery"
    return job
