"""What our containers and the trainer's have in common: the store, and safe settings."""

from dataclasses import dataclass, field

from deltadeck import settings
from deltadeck_operator.api import names
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import dig
from deltadeck_operator.api.resource import Resource

_STORE = "/deltadeck/store"
_CA = "/deltadeck/ca"
_SECRET_KEYS = {
    settings.S3_ACCESS_KEY_ID: "AWS_ACCESS_KEY_ID",
    settings.S3_SECRET_ACCESS_KEY: "AWS_SECRET_ACCESS_KEY",
    settings.S3_SESSION_TOKEN: "AWS_SESSION_TOKEN",
}


@dataclass(frozen=True)
class Image:
    """Our image. It comes from the chart, never from a resource."""

    name: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()


@dataclass
class StoreAccess:
    """What a container needs to reach the store."""

    env: list[Manifest] = field(default_factory=list)
    mounts: list[Manifest] = field(default_factory=list)
    volumes: list[Manifest] = field(default_factory=list)


def literal(text: str) -> str:
    """`$` is doubled, or the kubelet would expand `$(NAME)` in a variable or an argument."""
    return text.replace("$", "$$")


def variables(values: dict[str, str | None]) -> list[Manifest]:
    """Those that are set."""
    return [{"name": name, "value": literal(text)} for name, text in values.items() if text]


def locate(store: str) -> str:
    """An S3 URI as it is, or a folder of the volume as containers see it."""
    return store if store.startswith("s3://") else f"{_STORE}/{store}"


def store_access(resource: Resource, volumes: list[Manifest]) -> StoreAccess:
    """`volumes` are those that the pod has already."""
    storage = resource.spec.storage
    values = {
        settings.URI: locate(storage.uri or storage.path or resource.name),
        settings.S3_ENDPOINT: storage.endpoint,
        settings.S3_REGION: storage.region,
        settings.S3_CA_BUNDLE: storage.ca_config_map and f"{_CA}/ca.crt",
    }
    access = StoreAccess(variables(values))
    if secret := storage.credentials_secret:
        for name, key in _SECRET_KEYS.items():
            source = {"name": secret, "key": key, "optional": name == settings.S3_SESSION_TOKEN}
            access.env.append({"name": name, "valueFrom": {"secretKeyRef": source}})
    if storage.ca_config_map:
        bundle = {"name": storage.ca_config_map, "items": [{"key": "ca.crt", "path": "ca.crt"}]}
        access.volumes.append({"name": "deltadeck-ca", "configMap": bundle})
        access.mounts.append({"name": "deltadeck-ca", "mountPath": _CA, "readOnly": True})
    if claim := storage.claim_name:
        # A pod that lists one claim as two volumes can wait forever for the second to mount.
        listed = (v for v in volumes if dig(v, "persistentVolumeClaim", "claimName") == claim)
        ours = {"name": "deltadeck-store", "persistentVolumeClaim": {"claimName": claim}}
        volume = next(listed, ours)
        access.volumes.append(volume)
        access.mounts.append({"name": volume["name"], "mountPath": _STORE})
    return access


def user_of(pod_spec: Manifest, trainer: Manifest) -> Manifest:
    """The user and group that the trainer is told to run as. Ours share them, and its files."""
    context = {**pod_spec.get("securityContext", {}), **trainer.get("securityContext", {})}
    return {key: context[key] for key in ("runAsUser", "runAsGroup") if key in context}


def our_container(name: str, image: Image, command: list[str], user: Manifest) -> Manifest:
    """A container of our image that the restricted Pod Security level admits."""
    return {
        "name": name,
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "command": command,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            **user,
            "runAsNonRoot": user.get("runAsUser") != 0,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def store_pod(
    name: str,
    resource: Resource,
    identity: Manifest | None,
    image: Image,
    command: list[str],
    cpu: int | str,
    memory_bytes: int,
) -> Manifest:
    """The spec of a pod of ours that reaches the store with the trainer's `identity`."""
    access, memory = store_access(resource, []), {"memory": str(memory_bytes)}
    container = {
        **our_container(name, image, command, user_of(identity or {}, {})),
        "env": access.env,
        "volumeMounts": access.mounts,
        "resources": {"requests": {"cpu": str(cpu), **memory}, "limits": memory},
    }
    spec = {
        **(identity or {}),
        "containers": [container],
        "volumes": access.volumes,
        "imagePullSecrets": [{"name": secret} for secret in image.pull_secrets],
    }
    if resource.spec.storage.claim_name:
        # A ReadWriteOnce volume can be shared only on the trainer's node.
        trainers = {"matchLabels": {names.CHECKPOINT: resource.name}}
        term = {"labelSelector": trainers, "topologyKey": "kubernetes.io/hostname"}
        near = [{"weight": 100, "podAffinityTerm": term}]
        spec["affinity"] = {
            "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": near}
        }
    return spec
