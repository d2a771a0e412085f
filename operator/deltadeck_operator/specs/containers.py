"""What our containers and pods have in common: the image, the identity, and safe settings."""

import hashlib
import json
from dataclasses import dataclass, replace

from deltadeck_operator.api import names
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pod_settings import PodSettings
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.status import MergeStatus
from deltadeck_operator.specs.access import referenced_access, store_access

_IDENTITY_LABELS = ("azure.workload.identity/use",)


@dataclass(frozen=True)
class Image:
    """Our image. It comes from the chart, never from a resource."""

    name: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()

    def pinned(self, name: str | None) -> "Image":
        """The image of that earlier release, if one is named."""
        return replace(self, name=name or self.name)


def _security_context(pod_spec: Manifest, container: Manifest) -> Manifest:
    return {**pod_spec.get("securityContext", {}), **container.get("securityContext", {})}


def user_of(pod_spec: Manifest, trainer: Manifest) -> Manifest:
    """The user and group that the trainer is told to run as. Ours share them, and its files."""
    context = _security_context(pod_spec, trainer)
    return {key: context[key] for key in ("runAsUser", "runAsGroup") if key in context}


def has_seccomp(pod_spec: Manifest, trainer: Manifest) -> bool:
    """The restricted level demands a profile, and OpenShift's `anyuid` forbids one."""
    return "seccompProfile" in _security_context(pod_spec, trainer)


def note_identity(record: MergeStatus, pod: Pod) -> None:
    """Records what lets our pods reach the store as this trainer does, and run where it can."""
    shared = ("fsGroup", "fsGroupChangePolicy", "supplementalGroups", "seLinuxOptions")
    context = {k: v for k, v in pod.spec.get("securityContext", {}).items() if k in shared}
    record.pod = {
        "serviceAccountName": pod.spec.get("serviceAccountName", "default"),
        "securityContext": {**context, **user_of(pod.spec, pod.trainer)},
        "tolerations": pod.spec.get("tolerations", []),
    }
    record.pod_labels = {k: v for k, v in pod.labels.items() if k in _IDENTITY_LABELS}
    record.seccomp = has_seccomp(pod.spec, pod.trainer)


def our_container(
    name: str, image: Image, command: list[str], user: Manifest, seccomp: bool
) -> Manifest:
    """A container of our image that the restricted Pod Security level admits."""
    return {
        "name": name,
        "image": image.name,
        "imagePullPolicy": image.pull_policy,
        "command": command,
        "securityContext": {
            **user,
            "runAsNonRoot": user.get("runAsUser") != 0,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            **({"seccompProfile": {"type": "RuntimeDefault"}} if seccomp else {}),
        },
    }


def digest_of(wanted: object) -> str:
    """The API server fills in defaults, so what comes back cannot be compared, and this is."""
    return hashlib.sha256(json.dumps(wanted, sort_keys=True).encode()).hexdigest()[:16]


def marked(metadata: Manifest, wanted: PodSettings) -> Manifest:
    """Adds the resource's own labels and annotations, but for any under our prefix."""
    added = {}
    for kind, theirs in (("labels", wanted.labels), ("annotations", wanted.annotations)):
        allowed = {k: v for k, v in theirs.items() if not k.startswith(f"{names.GROUP}/")}
        added[kind] = allowed | metadata.get(kind, {})
    return metadata | added


def store_pod(
    resource: Resource,
    record: MergeStatus,
    wanted: PodSettings,
    image: Image,
    label: str,
    container: Manifest,
) -> Manifest:
    """The template of a pod of ours that reaches the store with the trainer's identity.

    `container` has its `name`, its `command` and whatever else is particular to it.
    """
    identity = record.pod or {}
    name, command, user = container["name"], container["command"], user_of(identity, {})
    container = our_container(name, image, command, user, record.seccomp) | container
    spec = {
        **identity,
        "containers": [container],
        "imagePullSecrets": [{"name": secret} for secret in image.pull_secrets],
    }
    for access in (referenced_access(wanted), store_access(resource, [])):
        access.apply(container, spec)
    if resource.spec.storage.claim_name:
        # A ReadWriteOnce volume can be shared only on the trainer's node.
        trainers = {"matchLabels": {names.CHECKPOINT: resource.name}}
        term = {"labelSelector": trainers, "topologyKey": "kubernetes.io/hostname"}
        near = [{"weight": 100, "podAffinityTerm": term}]
        spec["affinity"] = {
            "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": near}
        }
    placement = {"node_selector", "tolerations", "affinity", "priority_class_name"}
    spec |= wanted.model_dump(include=placement, exclude_defaults=True)
    labels = {**record.pod_labels, label: resource.name}
    return {"metadata": marked({"labels": labels}, wanted), "spec": spec}
