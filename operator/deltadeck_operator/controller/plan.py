"""The whole decision about one resource, as a pure function of what was observed."""

from dataclasses import dataclass
from datetime import datetime

from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Patch
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.status import Status
from deltadeck_operator.controller.conditions import Finding, condition, update_conditions
from deltadeck_operator.controller.figures import note_figures
from deltadeck_operator.controller.merges import absorb_merge, plan_merges
from deltadeck_operator.recovery.bare_pods import recreate_bare_pods, remember_bare_pods
from deltadeck_operator.recovery.healing import heal
from deltadeck_operator.recovery.in_place import exit_generation
from deltadeck_operator.recovery.tracking import track
from deltadeck_operator.specs.containers import Image
from deltadeck_operator.specs.serving import plan_serving


@dataclass(frozen=True)
class Plan:
    """To be done in this order, so that an operator killed at any point can carry on."""

    first: list[Action]
    status: Status
    then: list[Action]


def plan(observed: Observed, image: Image) -> Plan:
    status = observed.resource.status.model_copy(deep=True)
    status.observed_generation = observed.resource.metadata["generation"]
    # A running sidecar knows more than a merge that has ended, so it is heard last.
    events = absorb_merge(observed, status) + note_figures(observed, status)
    events += track(observed, status)
    actions = heal(observed, status) + recreate_bare_pods(observed, status)
    actions += _direct(observed, status)
    actions += plan_merges(observed, status, image) + plan_serving(observed, status, image)
    events += update_conditions(observed, status)
    return Plan(remember_bare_pods(observed, status), status, actions + events)


def refusal(body: Manifest, problem: str, now: datetime) -> Status:
    """The status of a resource that the CRD let through but that we cannot read."""
    status = Status.model_validate(body.get("status", {}))
    status.observed_generation = generation = body["metadata"]["generation"]
    before = next((found for found in status.conditions if found.type == "Ready"), None)
    finding: Finding = "False", "InvalidSpec", problem
    status.conditions = [condition("Ready", finding, before, generation, now)]
    return status


def _direct(observed: Observed, status: Status) -> list[Action]:
    """The kubelet rewrites a pod's downward API files when its annotations change."""
    actions: list[Action] = []
    for pod in observed.pods:
        generation = exit_generation(pod, observed, status.recovery)
        wanted = {names.DIRECTIVES: observed.resource.directives(status, generation)}
        if pod.injected and pod.live and not wanted.items() <= pod.annotations.items():
            actions.append(Patch("pods", pod.name, pod.uid, {"metadata": {"annotations": wanted}}))
    return actions
