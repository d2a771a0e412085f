"""The volume in which a pod keeps the node's copy, and what that takes of the node."""

from kubernetes.utils import parse_quantity

from deltadeck import settings
from deltadeck.errors import ConfigError
from deltadeck_operator.api.fields import size
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import dig, named
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.specs.access import Access, variables

_NAME, _FOLDER = "deltadeck-cache", "/deltadeck/cache"


def cache_access(resource: Resource, volumes: list[Manifest]) -> Access:
    """What the trainer and the sidecar both get. `volumes` are those that the pod has already."""
    if not resource.spec.cache:
        return Access()
    volume, bound = _volume(resource, volumes)
    env = variables({settings.CACHE: _FOLDER, settings.CACHE_SIZE: str(bound or "")})
    return Access(env, [{"name": volume["name"], "mountPath": _FOLDER}], [volume])


def cache_needs(resource: Resource, volumes: list[Manifest]) -> tuple[int, int]:
    """The bytes of the node's disk, and of memory, that the sidecar must ask for."""
    if not resource.spec.cache:
        return 0, 0
    volume, bound = _volume(resource, volumes)
    if dig(volume, "emptyDir", "medium") != "Memory":
        return bound * (not resource.spec.cache.volume), 0
    if not bound:
        raise ConfigError(
            f'the volume "{volume["name"]}" is in memory, which the sidecar is charged for; give'
            " it a sizeLimit, or set spec.cache.size"
        )
    return 0, bound


def _volume(resource: Resource, volumes: list[Manifest]) -> tuple[Manifest, int]:
    """The volume, and the most that the copy may take of it, or 0 for all that is free."""
    cache = resource.spec.cache
    assert cache
    volume = {"name": _NAME, "emptyDir": {"sizeLimit": cache.size}}
    if cache.volume and not (volume := named(volumes, cache.volume)):
        raise ConfigError(
            f'DeltaCheckpoint "{resource.name}" keeps its cache in the volume "{cache.volume}",'
            " which the pod does not have; add it, or change spec.cache"
        )
    limit = dig(volume, "emptyDir", "sizeLimit")  # Past this, the kubelet evicts the pod.
    bounds = cache.size and size(cache.size), limit and int(parse_quantity(limit))
    return volume, min((bound for bound in bounds if isinstance(bound, int)), default=0)
