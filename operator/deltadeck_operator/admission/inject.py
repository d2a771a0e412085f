"""Connects a pod to its resource. Doing so twice changes nothing more."""

from copy import deepcopy
from dataclasses import dataclass, field

from deltadeck import settings
from deltadeck.errors import ConfigError
from deltadeck_operator.api import names
from deltadeck_operator.api.fields import seconds
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Policies
from deltadeck_operator.api.pods import Pod, named
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.specs.access import Access, locate, put, store_access, variables
from deltadeck_operator.specs.cache import cache_access
from deltadeck_operator.specs.containers import Image
from deltadeck_operator.specs.sidecar import STAGING, add_sidecar, gpus_of, sidecar_port

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_TORCHRUN_GRACE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
# The API server fills these in before we see the pod, so they stand for "not set".
DEFAULT_GRACE_SECONDS = 30
_DEFAULT_TOLERATION_SECONDS = 300


@dataclass(frozen=True)
class Admitted:
    body: Manifest
    warnings: list[str] = field(default_factory=list)
    """One for each thing that was overridden. `kubectl` prints them."""


@dataclass(frozen=True)
class Membership:
    """A new pod's place in its workload."""

    workload: str
    token: str
    """Random, and another for each pod."""
    peer: str | None = None
    """An earlier pod, with whose trainers this one's have to form one process group."""


def inject(
    pod: Manifest, resource: Resource, image: Image, membership: Membership, policies: Policies
) -> Admitted:
    """Adds the sidecar to a training pod."""
    pod = deepcopy(pod)
    spec, trainers = pod["spec"], find_trainers(Pod(pod), resource)
    warnings = _set_timeouts(spec, resource)
    if len(trainers) > 1:
        warnings.append(
            f'DeltaCheckpoint "{resource.name}" does not say which container trains, so each gets '
            "the store, and a crash of any restarts training; set spec.container"
        )
    earlier = named(Pod(pod).sidecar.get("ports"), names.SIDECAR).get("containerPort")
    port = earlier or sidecar_port(spec, resource, membership.token)
    # A trainer that sets the variable to nothing may train alone, as an elastic one may have to.
    alone = any(named(trainer.get("env"), settings.PEER) for trainer in trainers)
    add_sidecar(spec, trainers, resource, image, policies, port, None if alone else membership.peer)
    for trainer in trainers:
        warnings += _connect(trainer, spec, resource, membership.workload, port)
    put(spec, "imagePullSecrets", [{"name": name} for name in image.pull_secrets])
    marks = {
        names.WORKLOAD: membership.workload,
        names.CONTAINER: ",".join(trainer["name"] for trainer in trainers),
        names.DIRECTIVES: resource.directives(resource.status),
    }
    if spec.get("nodeName"):
        marks[names.PINNED] = "true"
    pod["metadata"].setdefault("annotations", {}).update(marks)
    return Admitted(pod, warnings)


def inject_reader(pod: Manifest, resource: Resource) -> Admitted:
    """Gives each container of an evaluator or a notebook the store's settings, and no sidecar."""
    pod, warnings = deepcopy(pod), []
    spec = pod["spec"]
    for container in spec["containers"]:
        access = store_access(resource, spec.get("volumes", []))
        access.env += variables({settings.READER: "true"})
        warnings += _give(access, container, spec, resource)
    return Admitted(pod, warnings)


def find_trainers(pod: Pod, resource: Resource) -> list[Manifest]:
    """The containers that may train. Where nothing tells which one does, that is all of them."""
    containers: list[Manifest] = pod.spec["containers"]
    if wanted := resource.spec.container:
        if trainer := named(containers, wanted):
            return [trainer]
        present = ", ".join(container["name"] for container in containers)
        raise ConfigError(
            f'DeltaCheckpoint "{resource.name}" has container "{wanted}", but the pod has only '
            f"{present}; change spec.container"
        )
    default = named(containers, pod.annotations.get(_DEFAULT_CONTAINER, ""))
    known = next(filter(gpus_of, containers), default)
    # A pod that is created again keeps its trainers, whatever other webhooks have added to it.
    return pod.trainers or ([known] if known else containers)


def _connect(
    trainer: Manifest, spec: Manifest, resource: Resource, workload: str, port: int
) -> list[str]:
    access = store_access(resource, spec.get("volumes", []))
    values = {
        settings.STAGING: STAGING["mountPath"],
        settings.WORKLOAD: workload,
        settings.INIT_FROM: resource.spec.init_from and locate(resource.spec.init_from),
    }
    if not named(trainer.get("env"), _TORCHRUN_GRACE):
        values[_TORCHRUN_GRACE] = str(spec["terminationGracePeriodSeconds"])
    uid = {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.uid"}}
    access.env += [*variables(values), {"name": settings.POD, "valueFrom": uid}]
    cache = cache_access(resource, spec.get("volumes", []))
    access.env += cache.env
    access.mounts += [STAGING, *cache.mounts]
    # The sidecar has the trainer save. SIGTERM waits for that, since it may end a wrapper, and the
    # container with it.
    hold = {"httpGet": {"path": "/detached", "port": port}}
    trainer.setdefault("lifecycle", {}).setdefault("preStop", hold)
    return _give(access, trainer, spec, resource)


def _give(access: Access, container: Manifest, spec: Manifest, resource: Resource) -> list[str]:
    """Applies `access`, and returns a warning for each of the container's variables it replaces."""
    warnings = []
    for ours in access.env:
        if named(container.get("env"), ours["name"]) in ({}, ours):
            continue
        if ours["name"] == settings.URI:
            raise ConfigError(
                f'container "{container["name"]}" sets {settings.URI}, but DeltaCheckpoint '
                f'"{resource.name}" stores in {ours["value"]}; remove the variable'
            )
        warnings.append(
            f'DeltaCheckpoint "{resource.name}" overrides {ours["name"]} in container '
            f'"{container["name"]}"'
        )
    access.apply(container, spec)
    return warnings


def _set_timeouts(spec: Manifest, resource: Resource) -> list[str]:
    recovery, warnings = resource.spec.recovery, []
    grace, toleration_seconds = (
        round(seconds(duration)) for duration in (recovery.grace_period, recovery.node_loss_timeout)
    )
    if spec.get("terminationGracePeriodSeconds") in (None, DEFAULT_GRACE_SECONDS):
        spec["terminationGracePeriodSeconds"] = grace
        if grace != DEFAULT_GRACE_SECONDS:
            warnings.append(
                f"terminationGracePeriodSeconds is {grace}, from recovery.gracePeriod, in place "
                f"of the default {DEFAULT_GRACE_SECONDS}"
            )
    for toleration in spec.get("tolerations", []):
        untouched = toleration.get("tolerationSeconds") == _DEFAULT_TOLERATION_SECONDS
        differs = toleration_seconds != _DEFAULT_TOLERATION_SECONDS
        if untouched and differs and toleration.get("key") in _NODE_TAINTS:
            toleration["tolerationSeconds"] = toleration_seconds
            warnings.append(
                f"{toleration['key']} is tolerated for {toleration_seconds} s, from "
                f"recovery.nodeLossTimeout, in place of the default {_DEFAULT_TOLERATION_SECONDS}"
            )
    return warnings
