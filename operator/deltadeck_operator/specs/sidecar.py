"""Builds the sidecar's container, and the volumes that it shares with the trainer."""

import zlib

from kubernetes.utils import parse_quantity

from deltadeck import settings
from deltadeck.errors import ConfigError
from deltadeck_operator.api import names
from deltadeck_operator.api.fields import size
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Policies
from deltadeck_operator.api.pods import dig, named
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.specs.access import Access, put, store_access, trainers_access, variables
from deltadeck_operator.specs.cache import cache_access, cache_needs
from deltadeck_operator.specs.containers import Image, has_seccomp, our_container, user_of
from deltadeck_operator.specs.sizing import DISK, MIB, Wanted, memory_share, sized

STAGING = {"name": "deltadeck-staging", "mountPath": "/deltadeck/staging"}
_DIRECTIVES = {"name": "deltadeck-directives", "mountPath": "/deltadeck/directives"}
_LEAST_ARENA = 32 * MIB
_HOST_PORTS = 1000


def gpus_of(container: Manifest) -> int:
    """A claim of dynamic resource allocation counts as one GPU: the pod does not say more."""
    limits = dig(container, "resources", "limits") or {}
    return len(dig(container, "resources", "claims") or []) + sum(
        int(parse_quantity(count))
        for name, count in limits.items()
        if name.endswith("/gpu") or name.startswith("nvidia.com/mig-")
    )


def arena_of(sidecar: Manifest) -> int:
    command = sidecar["command"]
    return int(command[command.index("--arena") + 1])


def sidecar_port(spec: Manifest, resource: Resource, token: str) -> int:
    """On the host's network, pods draw their ports. The scheduler parts two that draw alike."""
    port = resource.spec.sidecar.port
    if spec.get("hostNetwork"):
        port += zlib.crc32(token.encode()) % min(_HOST_PORTS, 65536 - port)
    return port


def add_sidecar(
    spec: Manifest,
    trainers: list[Manifest],
    resource: Resource,
    image: Image,
    policies: Policies,
    port: int,
    peer: str | None,
) -> None:
    """A workload may be pinned to an earlier release's image, which would refuse an option that
    it does not know. So whatever is new goes to the sidecar in a variable.
    """
    trainer, staging = trainers[0], STAGING["mountPath"]
    arena, resources = _arena_and_resources(spec, trainer, resource, policies)
    command = ["python", "-m", "deltadeck_sidecar", "--staging", staging]
    command += ["--arena", str(arena), "--port", str(port)]
    command += ["--directives", f"{_DIRECTIVES['mountPath']}/directives.json"]
    user, seccomp = user_of(spec, trainer), has_seccomp(spec, trainer)
    sidecar = {
        **our_container(names.SIDECAR, image, command, user, seccomp),
        "restartPolicy": "Always",
        "ports": [{"name": names.SIDECAR, "containerPort": port}],
        "resources": resources,
        # Not by HTTP, which Istio sends through a proxy that may start only after us.
        "startupProbe": {
            "exec": {"command": ["test", "-S", f"{staging}/socket"]},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 300,
        },
        # The kubelet runs this as soon as the pod begins to stop. SIGTERM comes only at the end.
        "lifecycle": {"preStop": {"exec": {"command": ["touch", f"{staging}/stopping"]}}},
    }
    volumes = spec.get("volumes", [])
    inherited = [trainers_access(container, volumes) for container in reversed(trainers)]
    own = variables({settings.REPORT: "/dev/termination-log", settings.PEER: peer})
    shared = Access(own, [STAGING, _DIRECTIVES], _volumes(arena))
    store = store_access(resource, volumes)
    for access in inherited:
        access.env = [variable for variable in access.env if not named(store.env, variable["name"])]
    for access in (*inherited, store, shared, cache_access(resource, volumes)):
        access.apply(sidecar, spec)
    put(spec, "initContainers", [sidecar])


def _arena_and_resources(
    spec: Manifest, trainer: Manifest, resource: Resource, policies: Policies
) -> tuple[int, Manifest]:
    wanted = resource.spec.sidecar
    arena = size(wanted.arena) if wanted.arena else 1024 * MIB * gpus_of(trainer) or 256 * MIB
    # The sidecar allocates the arena, so it is the container that is charged for it.
    disk, in_memory = cache_needs(resource, spec.get("volumes", []))
    memory = -(-(arena + size(wanted.memory) + in_memory) // MIB) * MIB
    limits: Wanted = {"memory": memory}
    if _guaranteed(spec):
        limits["cpu"] = wanted.cpu or 1
    requests: Wanted = {"cpu": wanted.cpu or "100m", **limits} | ({DISK: disk} if disk else {})
    # An emptyDir counts against the sum of the pod's limits, but only if it has any.
    if disk and any(dig(c, "resources", "limits", DISK) for c in _theirs(spec)):
        limits[DISK] = disk
    resources = sized(requests, limits, wanted.resources, policies)
    share = memory_share(resources, memory)
    if not wanted.arena:
        arena = max(int(arena * share) // MIB * MIB, _LEAST_ARENA)
    if arena + in_memory + 64 * MIB > share * memory and share < 1:
        raise ConfigError(
            f"the sidecar may have {resources['limits']['memory']} of memory, which is too little "
            f"for an arena of {arena // MIB}Mi; lower sidecar.arena, or raise the limit in "
            "sidecar.resources or the namespace's LimitRange"
        )
    return arena, resources


def _guaranteed(spec: Manifest) -> bool:
    """Whether the pod is in the Guaranteed class, which one container can take it out of."""

    def fixed(container: Manifest, name: str) -> bool:
        limit, request = (dig(container, "resources", k, name) for k in ("limits", "requests"))
        return limit is not None and parse_quantity(request or limit) == parse_quantity(limit)

    return all(fixed(c, name) for c in _theirs(spec) for name in ("cpu", "memory"))


def _theirs(spec: Manifest) -> list[Manifest]:
    every = [*spec.get("initContainers", []), *spec["containers"]]
    return [container for container in every if container["name"] != names.SIDECAR]


def _volumes(arena: int) -> list[Manifest]:
    field = {"fieldPath": f"metadata.annotations['{names.DIRECTIVES}']"}
    memory = {"medium": "Memory", "sizeLimit": f"{arena // MIB + 16}Mi"}
    return [
        {"name": STAGING["name"], "emptyDir": memory},
        {
            "name": _DIRECTIVES["name"],
            "downwardAPI": {"items": [{"path": "directives.json", "fieldRef": field}]},
        },
    ]
