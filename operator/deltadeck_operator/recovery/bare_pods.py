"""Creates a failed bare pod again, under its own name, since no controller will."""

from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Create, Delete
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.status import Status
from deltadeck_operator.recovery.budget import given_up, may_restart
from deltadeck_operator.recovery.failures import ended_on_purpose
from deltadeck_operator.recovery.tracking import pods_of_workload

_SET_BY_THE_CLUSTER = ("ephemeralContainers", "overhead", "preemptionPolicy", "priority")


def remember_bare_pods(observed: Observed, status: Status) -> list[Action]:
    """Saves each failed bare pod as a PodTemplate, which outlives both it and this operator."""
    if given_up(observed.resource.spec.recovery, status):
        return []
    record = status.recovery
    saved = {template["metadata"]["annotations"][names.REPLACES] for template in observed.templates}
    before = observed.resource.status.recovery.retired
    actions: list[Action] = []
    for pod in pods_of_workload(observed, status):
        newly_retired = pod.uid in record.retired and pod.uid not in before
        if newly_retired and not (pod.owner or pod.uid in saved or ended_on_purpose(pod)):
            marks = {names.REPLACES: pod.uid}
            metadata = observed.resource.child(f"deltadeck-{pod.uid}", names.CHECKPOINT, marks)
            actions.append(Create("podtemplates", {"metadata": metadata, "template": _copy(pod)}))
    return actions


def _copy(pod: Pod) -> Manifest:
    unwanted = [*_SET_BY_THE_CLUSTER, *([] if names.PINNED in pod.annotations else ["nodeName"])]
    kept = ("name", "labels", "annotations", "ownerReferences")
    return {
        "metadata": {key: value for key, value in pod.body["metadata"].items() if key in kept},
        "spec": {key: value for key, value in pod.spec.items() if key not in unwanted},
    }


def recreate_bare_pods(observed: Observed, status: Status) -> list[Action]:
    """Frees each saved pod's name, creates it again, and drops the template once it exists."""
    limits = observed.resource.spec.recovery
    present = {pod.name: pod for pod in observed.pods if not pod.gone}
    actions: list[Action] = []
    for saved in observed.templates:
        metadata, template = saved["metadata"], saved["template"]
        holder = present.get(template["metadata"]["name"])
        current = Pod(template).workload == status.recovery.workload
        replaced = holder and holder.uid != metadata["annotations"][names.REPLACES]
        if replaced or not current or given_up(limits, status):
            actions.append(Delete("podtemplates", metadata["name"], metadata["uid"]))
        elif holder is None:
            pinned = "nodeName" in template["spec"]
            if not pinned or may_restart(limits, status, observed.now):
                actions.append(Create("pods", template))
        elif not (holder.live or holder.deleting):
            actions.append(Delete("pods", holder.name, holder.uid))
    return actions
