"""What a DeltaCheckpoint asks for. The CRD and its reference page are generated from these models.

Nothing here names an image, a command or a service account: a resource's author does not choose
what the operator runs, or as whom.
"""

from typing import Annotated

from pydantic import ConfigDict, Field

from deltadeck_operator.api.fields import Cpu, Duration, Interval, Model, Name, Size, rules, text

_BUCKET = r"s3://[a-zA-Z0-9][-a-zA-Z0-9._]*(/.*)?"
# No part begins with a dot, so that none is `..`.
_FOLDER = r"[^/.:][^/:]*(/[^/.][^/]*)*/?"

_Uri = Annotated[
    str, text(f"^{_BUCKET}$", 'write "s3://bucket/prefix"; for a volume, set claimName', 1024)
]
_Endpoint = Annotated[str, text(r"^https?://[^\s/]+\S*$", 'write a URL, as "http://minio:9000"')]
_Folder = Annotated[
    str, text(f"^{_FOLDER}$", 'write a folder inside the volume, as "runs/a"', 1024)
]
_Source = Annotated[
    str,
    text(
        f"^({_BUCKET}|{_FOLDER})$",
        'write "s3://bucket/prefix", or a folder inside the volume',
        1024,
    ),
]


class Storage(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "has(self.uri) != has(self.claimName)",
                'set one of uri ("s3://bucket/prefix") and claimName (a PersistentVolumeClaim)',
            ),
            (
                "has(self.uri) || !(has(self.endpoint) || has(self.region) "
                "|| has(self.credentialsSecret) || has(self.caConfigMap))",
                "endpoint, region, credentialsSecret and caConfigMap go with uri; remove them",
            ),
            (
                "has(self.claimName) || !has(self.path)",
                "path goes with claimName; put an S3 prefix in uri",
            ),
            ("self == oldSelf", "storage is immutable; create another resource, with initFrom"),
        )
    )

    uri: _Uri | None = None
    """The store, as `s3://bucket/prefix`. The bucket must exist."""
    endpoint: _Endpoint | None = None
    """The URL of an S3 service other than AWS."""
    region: Annotated[str, Field(max_length=64)] | None = None
    """The bucket's region."""
    credentials_secret: Name | None = None
    """A Secret with the keys `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and, optionally,
    `AWS_SESSION_TOKEN`. Without one, the pod's own identity is used."""
    ca_config_map: Name | None = None
    """A ConfigMap whose key `ca.crt` holds the certificate of the endpoint's private CA."""
    claim_name: Name | None = None
    """A PersistentVolumeClaim to store in. Pods on several nodes need `ReadWriteMany`."""
    path: _Folder | None = None
    """The folder in that volume. The default is the resource's name."""


class Retention(Model):
    keep_last: Annotated[int, Field(ge=1)] | None = None
    """How many of the newest checkpoints to keep."""
    keep_every: Duration | None = None
    """Also keep one checkpoint in each period of this length."""
    keep_for: Duration | None = None
    """How long those periodic checkpoints are kept."""


class Recovery(Model):
    max_restarts: int = Field(default=100, ge=0)
    """How often one workload is restarted. A group's restart counts once."""
    max_restarts_without_progress: int = Field(default=10, ge=0)
    """How often in a row it is restarted with no new checkpoint in between."""
    stall_timeout: Duration | None = None
    """Restart a trainer that has not stepped for this long. Allow for restores and evaluation."""
    attach_timeout: Duration = "5m"
    """How long pods may run with no trainer attached before `Protected` turns false."""
    node_loss_timeout: Duration = "1m"
    """How long a pod stays on a node that is marked unreachable or not ready. It replaces
    Kubernetes' default of 5 minutes in new pods."""
    grace_period: Duration = "2m"
    """The time that a stopping pod has to save and upload. It replaces Kubernetes' default of
    30 seconds in new pods."""


class Sidecar(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.arena) || !isQuantity(self.arena) "
                "|| !quantity(self.arena).isLessThan(quantity('32Mi'))",
                "write an arena of at least 32Mi, and 16Mi more for each further trainer process",
            )
        )
    )

    arena: Size | None = None
    """The shared memory for checkpoints on their way to the store, split among the pod's trainer
    processes. The default is 1Gi for each GPU, or 256Mi with none."""
    memory: Size = "512Mi"
    """The sidecar's memory beyond the arena."""
    cpu: Cpu | None = None
    """The CPU request. The default is 100m; in a Guaranteed pod it is 1, and is the limit too."""
    port: int = Field(default=9731, ge=1024, le=65535)
    """The port of the sidecar's status and metrics."""


class Merge(Model):
    bound: float | None = Field(default=None, gt=1)
    """How many model sizes a restore may read after a merge. The merge's default is 1.5."""
    memory: Size = "512Mi"
    """The working memory of each merge pod. The pod asks for 512Mi more."""
    cpu: Cpu = "250m"
    """The CPU request of each merge pod."""
    bytes_per_pod: Size = "8Gi"
    """A merge gets one pod for each such amount that it reads."""
    max_pods: int = Field(default=8, ge=1, le=256)
    """The most pods that one merge is split over."""
    min_interval: Duration = "1m"
    """The least time from the end of one merge to the start of the next, while training runs."""
    grace_period: Duration = "10m"
    """How long unlisted objects stay before they are deleted, so that readers can finish."""
    timeout: Duration = "6h"
    """A merge that takes longer is stopped and tried again."""


class Serving(Model):
    token_secret: Name
    """A Secret whose key `token` holds the bearer token that clients must send."""
    replicas: int = Field(default=1, ge=0)
    """How many servers run. Each keeps its own copy of the tables on its node's disk."""
    tables: list[str] = Field(default=[])
    """Names or globs of the tensors to serve. Empty means all but optimizer state."""
    host_cache: Size = "256Mi"
    """Each server's memory for cached rows. The pod asks for 768Mi more."""
    cpu: Cpu = "250m"
    """The CPU request of each server."""


class Spec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.initFrom) || self.initFrom.startsWith('s3://') "
                "|| has(self.storage.claimName)",
                'initFrom is a folder, but storage has no claimName; write "s3://bucket/prefix"',
            )
        )
    )

    storage: Storage
    """Where checkpoints go: `uri` or `claimName`. Immutable. Deleting the resource deletes no
    data."""
    every: Interval | None = None
    """How often to checkpoint: a number of steps, or a duration such as `30s`. It overrides the
    trainer's own setting, and reaches running pods."""
    suspend: bool = False
    """Pauses periodic checkpoints. Training goes on. It reaches running pods."""
    container: Name | None = None
    """The container that trains. The default is the first that has GPUs, else the first."""
    init_from: _Source | None = None
    """Another store, whose newest checkpoint training starts from while this one is empty: an
    `s3://` URI, read with the same settings, or a folder in the same volume."""
    retention: Retention = Retention()
    """Which checkpoints merges keep. With nothing set, the trainer's policy holds: by default
    the newest five, one an hour for a day and one a day for a week. Saves are always kept."""
    recovery: Recovery = Recovery()
    """How failed pods are healed."""
    sidecar: Sidecar = Sidecar()
    """The injected container. Changes reach new pods only."""
    merge: Merge = Merge()
    """The Jobs that fold deltas and collect garbage."""
    serving: Serving | None = None
    """Serves rows of the newest checkpoint over HTTP, at the Service `NAME-embeddings:8000`."""
