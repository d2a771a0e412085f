"""The variables and volumes by which a container reaches the store."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from deltadeck import settings
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pod_settings import PROGRAM_FOLDERS, PodSettings
from deltadeck_operator.api.pods import dig, named
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.storage import S3, Storage

_STORE = "/deltadeck/store"
_CA = "/deltadeck/ca"
_AZURE_KEYS = ("STORAGE_ACCOUNT_KEY", "STORAGE_SAS_KEY", "CLIENT_ID", "CLIENT_SECRET", "TENANT_ID")
# For each kind of store: our variable, the Secret's key, and whether that key may be missing.
_SECRET_KEYS = {
    "s3": [
        (settings.S3_ACCESS_KEY_ID, "AWS_ACCESS_KEY_ID", False),
        (settings.S3_SECRET_ACCESS_KEY, "AWS_SECRET_ACCESS_KEY", False),
        (settings.S3_SESSION_TOKEN, "AWS_SESSION_TOKEN", True),
    ],
    "gs": [
        (f"{settings.CLOUD_PREFIX}GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_SERVICE_ACCOUNT_KEY", False)
    ],
    "az": [(f"{settings.CLOUD_PREFIX}AZURE_{key}", f"AZURE_{key}", True) for key in _AZURE_KEYS],
}
_ENDPOINTS = {
    "s3": settings.S3_ENDPOINT,
    "gs": f"{settings.CLOUD_PREFIX}GOOGLE_BASE_URL",
    "az": f"{settings.CLOUD_PREFIX}AZURE_STORAGE_ENDPOINT",
}
_STORE_VARIABLE = re.compile(
    r"(DELTADECK_)?(AWS|AZURE|GOOGLE)_.*|DELTADECK_S3_.*|GCE_METADATA_.*|(?i:(https?|all|no)_proxy)"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|IDENTITY_(ENDPOINT|HEADER)"
)
_CREDENTIAL_VOLUMES = {"secret", "projected", "configMap", "csi"}
# `envFrom` brings every key of its source, and these would load another program into our image.
_OUR_PROGRAM = {
    "PATH": "/usr/local/bin:/usr/bin:/bin",
    **dict.fromkeys(("PYTHONHOME", "PYTHONPATH", "LD_AUDIT", "LD_LIBRARY_PATH", "LD_PRELOAD"), ""),
    "PYTHONNOUSERSITE": "1",
}


@dataclass
class Access:
    """The parts of a container, and of its pod, that lead to the store."""

    env: list[Manifest] = field(default_factory=list)
    mounts: list[Manifest] = field(default_factory=list)
    volumes: list[Manifest] = field(default_factory=list)
    env_from: list[Manifest] = field(default_factory=list)

    def apply(self, container: Manifest, pod_spec: Manifest) -> None:
        put(container, "env", self.env)
        put(container, "volumeMounts", self.mounts, "mountPath")
        put(pod_spec, "volumes", self.volumes)
        if self.env_from:
            container["envFrom"] = self.env_from
            put(container, "env", [{"name": n, "value": text} for n, text in _OUR_PROGRAM.items()])


def put(parent: Manifest, field: str, items: list[Manifest], key: str = "name") -> None:
    """Adds items to a list. Each takes the place of one that has its name, or goes at the end."""
    if items:
        parent[field] = list({i[key]: i for i in [*parent.get(field, []), *items]}.values())


def literal(text: str) -> str:
    """`$` is doubled, or the kubelet would expand `$(NAME)` in a variable or an argument."""
    return text.replace("$", "$$")


def variables(values: dict[str, str | None]) -> list[Manifest]:
    """The entries of a container's `env`, for the values that are set."""
    return [{"name": name, "value": literal(text)} for name, text in values.items() if text]


def locate(store: str) -> str:
    """A URI as it is, or a folder of the volume as containers see it."""
    return store if _scheme(store) else f"{_STORE}/{store}"


def _scheme(store: str) -> str | None:
    return next((scheme for scheme in _ENDPOINTS if store.startswith(f"{scheme}://")), None)


def _settings(storage: Storage, scheme: str) -> dict[str, str | None]:
    s3 = storage.s3 or S3()
    return {
        _ENDPOINTS[scheme]: storage.endpoint,
        f"{settings.CLOUD_PREFIX}AZURE_STORAGE_ACCOUNT_NAME": storage.account,
        settings.S3_REGION: storage.region,
        settings.S3_CA_BUNDLE: storage.ca_config_map and f"{_CA}/ca.crt",
        settings.S3_ADDRESSING: s3.addressing,
        settings.S3_CHECKSUM: s3.checksum,
        settings.S3_ENCRYPTION: s3.encryption,
        settings.S3_KMS_KEY_ID: s3.kms_key_id,
        settings.S3_REQUESTER_PAYS: "true" if s3.requester_pays else None,
    }


def store_access(resource: Resource, volumes: list[Manifest]) -> Access:
    """What `spec.storage` gives every container. `volumes` are those that the pod has already."""
    storage = resource.spec.storage
    access = Access(variables({settings.URI: locate(storage.uri or storage.path or resource.name)}))
    if scheme := _scheme(storage.uri or ""):
        access.env += variables(_settings(storage, scheme))
        for name, key, optional in _SECRET_KEYS[scheme] if storage.credentials_secret else []:
            source = {"name": storage.credentials_secret, "key": key, "optional": optional}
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


def trainers_access(trainer: Manifest, volumes: list[Manifest]) -> Access:
    """What a sidecar takes from its trainer, to reach the store in the same way."""
    env: list[Manifest] = []
    for variable in reversed(trainer.get("env", [])):
        mentioned = any(f"$({variable['name']})" in later.get("value", "") for later in env)
        if mentioned or _STORE_VARIABLE.fullmatch(variable["name"]):
            env.insert(0, variable)
    paths = [PurePosixPath(variable.get("value", "")) for variable in env]
    access = Access(env, env_from=trainer.get("envFrom", []))
    for mount in trainer.get("volumeMounts", []):
        folder = PurePosixPath("/", mount["mountPath"])
        wanted = named(volumes, mount["name"]).keys() & _CREDENTIAL_VOLUMES
        wanted_by_name = any(path.is_relative_to(folder) for path in paths)
        hides_ours = len(folder.parts) < 2 or folder.parts[1] in PROGRAM_FOLDERS
        if (wanted or wanted_by_name) and not hides_ours and "subPathExpr" not in mount:
            place = {key: mount[key] for key in ("name", "mountPath", "subPath") if key in mount}
            access.mounts.append(place | {"readOnly": True})
            if folder.name == ".aws":  # boto3 finds it under $HOME, and ours is another.
                files = {"AWS_SHARED_CREDENTIALS_FILE": "credentials", "AWS_CONFIG_FILE": "config"}
                env[:0] = variables({name: str(folder / file) for name, file in files.items()})
    return access


def referenced_access(wanted: PodSettings) -> Access:
    """What a resource gives its merges or its servers, all of it by reference."""
    access = Access(env_from=[source.model_dump(exclude_none=True) for source in wanted.env_from])
    for number, mount in enumerate(wanted.mounts):
        source: Manifest
        if mount.secret:
            source = {"secret": {"name": mount.secret}}
        elif mount.config_map:
            source = {"configMap": {"name": mount.config_map}}
        else:
            source = {"serviceAccountToken": {"audience": mount.token_audience, "path": "token"}}
        name = f"mount-{number}"
        access.volumes.append({"name": name, "projected": {"sources": [source]}})
        access.mounts.append({"name": name, "mountPath": mount.mount_path, "readOnly": True})
    return access
