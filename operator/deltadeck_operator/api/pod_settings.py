"""What a resource may say about the pods that the operator runs for it: merges and servers."""

from typing import Annotated

from pydantic import ConfigDict, Field

from deltadeck_operator.api.fields import Cpu, Model, Name, Opaque, Size, rules, text

PROGRAM_FOLDERS = ("bin", "deltadeck", "dev", "lib", "lib64", "proc", "sbin", "sys", "usr")
"""A volume that is mounted in one of these could replace the program of our image."""

_MountPath = Annotated[
    str,
    Field(
        max_length=256,
        json_schema_extra=rules(
            (
                "self.matches('^(/[.]?[-a-zA-Z0-9_][-a-zA-Z0-9_.]*)+$') && self != '/etc' "
                f"&& !self.matches('^/({'|'.join(PROGRAM_FOLDERS)})(/|$)')",
                'write a folder that the image does not use, as "/var/run/secrets/store"',
            )
        ),
    ),
]


class Amounts(Model):
    cpu: Cpu | None = None
    """Cores, as `2` or `500m`."""
    memory: Size | None = None
    """Memory, as a size."""
    ephemeral_storage: Size | None = Field(default=None, alias="ephemeral-storage")
    """The node's disk, as a size."""


class Resources(Model):
    requests: Amounts = Amounts()
    """`cpu`, `memory` and `ephemeral-storage`."""
    limits: Amounts = Amounts()
    """`cpu`, `memory` and `ephemeral-storage`."""


class Reference(Model):
    name: Name
    """Its name, in the resource's namespace."""


class VariableSource(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("has(self.secretRef) != has(self.configMapRef)", "set secretRef or configMapRef")
        )
    )

    secret_ref: Reference | None = None
    """A Secret, each of whose keys becomes a variable."""
    config_map_ref: Reference | None = None
    """A ConfigMap, each of whose keys becomes a variable."""


class Mount(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "[has(self.secret), has(self.configMap), has(self.tokenAudience)].exists_one(x, x)",
                "set one of secret, configMap and tokenAudience",
            )
        )
    )

    mount_path: _MountPath
    """The folder in which the files appear."""
    secret: Name | None = None
    """A Secret."""
    config_map: Name | None = None
    """A ConfigMap."""
    token_audience: Annotated[str, text(r"^\S+$", "write an audience, with no spaces")] | None = (
        None
    )
    """A service account's token for this audience, as the file `token`."""


class PodSettings(Model):
    resources: Resources = Resources()
    """`requests` and `limits`, as in a container. Each amount replaces the one that the operator
    works out."""
    labels: dict[str, str] = Field(default={})
    """More labels for the pods and their owner, such as a queue's name."""
    annotations: dict[str, str] = Field(default={})
    """More annotations for the pods and their owner."""
    node_selector: dict[str, str] = Field(default={})
    """As in a pod."""
    tolerations: list[Opaque] | None = None
    """As in a pod. The default is the trainer's."""
    affinity: Opaque | None = None
    """As in a pod. With a volume as the store, the default prefers the trainer's node."""
    priority_class_name: Name | None = None
    """As in a pod."""
    env_from: list[VariableSource] = Field(default=[], max_length=16)
    """Secrets and ConfigMaps with variables, such as keys or a proxy's address. Each is
    `{secretRef: {name}}` or `{configMapRef: {name}}`."""
    mounts: list[Mount] = Field(default=[], max_length=16)
    """Files that those variables name. Each has a `mountPath`, and a `secret`, a `configMap` or a
    `tokenAudience` (the service account's token, as the file `token`)."""
