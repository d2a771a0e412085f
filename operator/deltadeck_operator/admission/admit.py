"""What the webhooks decide about a pod or a Job. A `ConfigError` refuses it."""

from copy import deepcopy

from deltadeck.errors import ConfigError
from deltadeck_operator.admission.inject import (
    DEFAULT_GRACE_SECONDS,
    Admitted,
    Membership,
    find_trainers,
    inject,
    inject_reader,
)
from deltadeck_operator.api import names, workloads
from deltadeck_operator.api.jobs import DEFAULT_BACKOFF_LIMIT, RAISED_BACKOFF_LIMIT
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, image_of
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.recovery.budget import must_wait
from deltadeck_operator.specs.containers import Image


def missing_resource(label: str, name: str) -> ConfigError:
    if not name:
        return ConfigError(f"the label {label} is empty; give it a DeltaCheckpoint's name")
    return ConfigError(
        f'the pod has the label {label}={name}, but DeltaCheckpoint "{name}" does not exist in '
        "its namespace; create it, or remove the label"
    )


def admit_pod(pod: Pod, observed: Observed, image: Image, token: str) -> Admitted:
    """`observed.pods` are those that already carry the same label."""
    resource, workload = observed.resource, workloads.identify(pod, token)
    others = [other for other in observed.pods if other.injected]
    for other in others:
        if other.live and other.workload != workload:
            raise ConfigError(
                f'DeltaCheckpoint "{resource.name}" is in use by '
                f"{workloads.describe(other.workload)} (pod {other.name}); wait for it to end, use "
                f"another resource, or give pods that train together the same {names.POD_GROUP} "
                "label"
            )
    peers = [other for other in others if other.workload == workload]
    staying = [peer for peer in peers if peer.uid not in resource.status.recovery.retired]
    membership = Membership(workload, token, workloads.earlier_peer(pod, staying))
    image = image.pinned(_earlier_image(pod, resource, workload, peers))
    admitted = inject(pod.body, resource, image, membership, observed.policies)
    free = pod.gated or pod.spec.get("nodeName") or workloads.restarts_its_own_group(pod)
    limits, status = resource.spec.recovery, resource.status
    if not free and must_wait(limits, status, workload, others, observed.now):
        admitted.body["spec"].setdefault("schedulingGates", []).append({"name": names.GATE})
    return admitted


def _earlier_image(pod: Pod, resource: Resource, workload: str, peers: list[Pod]) -> str | None:
    """The sidecar's image that this workload has used with this trainer's image, if any.

    The library in the trainer's image speaks one release's protocol and format.
    """
    record, trainer_image = resource.status.recovery, image_of(find_trainers(pod, resource))
    if (record.workload, record.trainer_image) == (workload, trainer_image):
        return record.image
    alike = [peer for peer in peers if image_of(peer.trainers) == trainer_image]
    return max(alike, key=lambda peer: peer.created).sidecar["image"] if alike else None


def admit_reader(pod: Pod, resource: Resource) -> Admitted:
    if names.CHECKPOINT in pod.labels:
        raise ConfigError(
            f"the pod has both {names.CHECKPOINT} and {names.READ}; remove the second. A trainer "
            "reads other prefixes with the settings of its own store"
        )
    return inject_reader(pod.body, resource)


def admit_job(job: Manifest, created: bool = True) -> Admitted:
    """Needs no resource, so that the two can be applied in either order.

    An update comes here too: `kubectl apply` puts back the values that its manifest has.
    """
    job, warnings = deepcopy(job), []
    spec = job["spec"]
    template = Pod(spec["template"])
    if spec.get("podReplacementPolicy") != "Failed":
        spec["podReplacementPolicy"] = "Failed"
        warnings.append(
            "podReplacementPolicy is Failed, so that a new pod waits for the old one's last save"
        )
    default_limit = spec.get("backoffLimit", DEFAULT_BACKOFF_LIMIT) == DEFAULT_BACKOFF_LIMIT
    own_rules = not default_limit or "podFailurePolicy" in spec or "backoffLimitPerIndex" in spec
    if not own_rules and (created or names.BUDGET in template.annotations):
        spec["backoffLimit"] = RAISED_BACKOFF_LIMIT
        spec["template"]["metadata"].setdefault("annotations", {})[names.BUDGET] = "recovery"
        warnings.append(
            f"backoffLimit is {RAISED_BACKOFF_LIMIT} in place of {DEFAULT_BACKOFF_LIMIT}, since "
            "the DeltaCheckpoint's spec.recovery limits restarts"
        )
    if created and template.spec.get("terminationGracePeriodSeconds") == DEFAULT_GRACE_SECONDS:
        warnings.append(
            "the pods get recovery.gracePeriod and recovery.nodeLossTimeout in place of the "
            "default grace period and tolerations"
        )
    return Admitted(job, warnings)
