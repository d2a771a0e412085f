"""Adds the sidecar to a training pod. Doing so twice changes nothing more."""

from copy import deepcopy

from kubernetes.utils import parse_quantity

from deltadeck import settings
from deltadeck.errors import ConfigError
from deltadeck_operator.api import names
from deltadeck_operator.api.fields import seconds, size
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import dig, named
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.specs.containers import (
    Image,
    StoreAccess,
    locate,
    our_container,
    store_access,
    user_of,
    variables,
)

_MIB = 2**20
_STAGING = {"name": "deltadeck-staging", "mountPath": "/deltadeck/staging"}
_DIRECTIVES = {"name": "deltadeck-directives", "mountPath": "/deltadeck/directives"}
_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
# The API server fills these in before we see the pod, so they stand for "not set".
_DEFAULT_GRACE_SECONDS = 30
_DEFAULT_TOLERATION_SECONDS = 300


def inject(pod: Manifest, resource: Resource, image: Image, workload: str) -> Manifest:
    pod = deepcopy(pod)
    spec = pod["spec"]
    trainer = _trainer(spec, resource)
    access = store_access(resource, spec.get("volumes", []))
    arena = _arena_bytes(trainer, resource)
    _connect(trainer, access, resource, workload)
    _put(spec, "initContainers", [_sidecar(spec, trainer, access, resource, image, arena)])
    _put(spec, "volumes", [*access.volumes, *_volumes(arena)])
    _put(spec, "imagePullSecrets", [{"name": name} for name in image.pull_secrets])
    _set_timeouts(spec, resource)
    marks = {names.WORKLOAD: workload, names.CONTAINER: trainer["name"]}
    marks[names.DIRECTIVES] = resource.directives
    if spec.get("nodeName"):
        marks[names.PINNED] = "true"
    pod["metadata"].setdefault("annotations", {}).update(marks)
    return pod


def _put(parent: Manifest, field: str, items: list[Manifest], key: str = "name") -> None:
    """Adds items at the end of a list, in place of any that have their names."""
    if items:
        ours = {item[key] for item in items}
        parent[field] = [item for item in parent.get(field, []) if item[key] not in ours] + items


def _gpus(container: Manifest) -> int:
    limits = dig(container, "resources", "limits") or {}
    return sum(
        int(parse_quantity(count))
        for name, count in limits.items()
        if name.endswith("/gpu") or name.startswith("nvidia.com/mig-")
    )


def _trainer(spec: Manifest, resource: Resource) -> Manifest:
    containers: list[Manifest] = spec["containers"]
    wanted = resource.spec.container
    if wanted is None:
        return next(filter(_gpus, containers), containers[0])
    if trainer := named(containers, wanted):
        return trainer
    present = ", ".join(container["name"] for container in containers)
    raise ConfigError(
        f'DeltaCheckpoint "{resource.name}" has container "{wanted}", but the pod has only '
        f"{present}; change spec.container"
    )


def _arena_bytes(trainer: Manifest, resource: Resource) -> int:
    if resource.spec.sidecar.arena:
        return size(resource.spec.sidecar.arena)
    return 1024 * _MIB * _gpus(trainer) or 256 * _MIB


def _connect(trainer: Manifest, access: StoreAccess, resource: Resource, workload: str) -> None:
    theirs, ours = (named(env, settings.URI) for env in (trainer.get("env"), access.env))
    if theirs and theirs != ours:
        raise ConfigError(
            f'container "{trainer["name"]}" sets {settings.URI}, but DeltaCheckpoint '
            f'"{resource.name}" stores in {ours["value"]}; remove the variable'
        )
    values = {
        settings.STAGING: _STAGING["mountPath"],
        settings.WORKLOAD: workload,
        settings.INIT_FROM: resource.spec.init_from and locate(resource.spec.init_from),
    }
    _put(trainer, "env", [*access.env, *variables(values)])
    _put(trainer, "volumeMounts", [*access.mounts, _STAGING], "mountPath")


def _guaranteed(spec: Manifest) -> bool:
    """Whether the pod is in the Guaranteed class, which one container can take it out of."""

    def fixed(container: Manifest, name: str) -> bool:
        limit, request = (dig(container, "resources", k, name) for k in ("limits", "requests"))
        return limit is not None and parse_quantity(request or limit) == parse_quantity(limit)

    theirs = [c for c in spec.get("initContainers", []) if c["name"] != names.SIDECAR]
    return all(fixed(c, name) for c in theirs + spec["containers"] for name in ("cpu", "memory"))


def _sidecar(
    spec: Manifest,
    trainer: Manifest,
    access: StoreAccess,
    resource: Resource,
    image: Image,
    arena: int,
) -> Manifest:
    wanted = resource.spec.sidecar
    command = ["python", "-m", "deltadeck_sidecar", "--staging", _STAGING["mountPath"]]
    command += ["--arena", str(arena), "--port", str(wanted.port)]
    command += ["--directives", f"{_DIRECTIVES['mountPath']}/directives.json"]
    # The sidecar allocates the arena, so it is the container that is charged for it.
    limits = {"memory": f"{-(-(arena + size(wanted.memory)) // _MIB)}Mi"}
    if _guaranteed(spec):
        limits["cpu"] = str(wanted.cpu or 1)
    return {
        **our_container(names.SIDECAR, image, command, user_of(spec, trainer)),
        "restartPolicy": "Always",
        "env": access.env,
        "volumeMounts": [*access.mounts, _STAGING, _DIRECTIVES],
        "ports": [{"name": names.SIDECAR, "containerPort": wanted.port}],
        "resources": {"requests": {"cpu": str(wanted.cpu or "100m"), **limits}, "limits": limits},
        "startupProbe": {
            "httpGet": {"path": "/healthz", "port": wanted.port},
            "periodSeconds": 1,
            "failureThreshold": 300,
        },
    }


def _volumes(arena: int) -> list[Manifest]:
    field = {"fieldPath": f"metadata.annotations['{names.DIRECTIVES}']"}
    memory = {"medium": "Memory", "sizeLimit": f"{arena // _MIB + 16}Mi"}
    return [
        {"name": _STAGING["name"], "emptyDir": memory},
        {
            "name": _DIRECTIVES["name"],
            "downwardAPI": {"items": [{"path": "directives.json", "fieldRef": field}]},
        },
    ]


def _set_timeouts(spec: Manifest, resource: Resource) -> None:
    recovery = resource.spec.recovery
    if spec.get("terminationGracePeriodSeconds") in (None, _DEFAULT_GRACE_SECONDS):
        spec["terminationGracePeriodSeconds"] = round(seconds(recovery.grace_period))
    for toleration in spec.get("tolerations", []):
        untouched = toleration.get("tolerationSeconds") == _DEFAULT_TOLERATION_SECONDS
        if untouched and toleration.get("key") in _NODE_TAINTS:
            toleration["tolerationSeconds"] = round(seconds(recovery.node_loss_timeout))
