"""What a DeltaCheckpoint asks for. The CRD and its reference page are generated from these models.

Nothing here names an image, a command or a service account: a resource's author does not choose
what the operator runs, or as whom.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from deltadeck_operator.api.fields import (
    Cpu,
    Duration,
    Interval,
    Model,
    Name,
    Size,
    StepOrTag,
    rules,
)
from deltadeck_operator.api.pod_settings import PodSettings, Resources
from deltadeck_operator.api.storage import Source, Storage


class Retention(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("has(self.keepBest) == has(self.by)", "keepBest and by go together; set both"),
            ("has(self.by) || !has(self.mode)", "mode goes with keepBest and by"),
        )
    )

    keep_last: Annotated[int, Field(ge=1)] | None = None
    """How many of the newest checkpoints to keep."""
    keep_every: Duration | None = None
    """Also keep one checkpoint in each period of this length."""
    keep_for: Duration | None = None
    """How long those periodic checkpoints are kept."""
    keep_best: Annotated[int, Field(ge=1)] | None = None
    """Also keep this many of the checkpoints that rank best by a metric."""
    by: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    """That metric's name."""
    mode: Literal["max", "min"] | None = None
    """Whether its largest value is best (`max`, the default) or its least (`min`)."""


class Recovery(Model):
    max_restarts: int = Field(default=100, ge=0)
    """How often one workload is restarted. A group's restart counts once."""
    max_restarts_without_progress: int = Field(default=10, ge=0)
    """How often in a row it is restarted with no new checkpoint in between."""
    max_restarts_before_checkpoint: int = Field(default=3, ge=0)
    """How often it is restarted after a crash, while it has never made a checkpoint."""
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
    """The port of the sidecar's status and metrics. On the host's network, each pod takes one of
    the 1,000 ports from this one on."""
    resources: Resources = Resources()
    """`requests` and `limits`, as in a container. Each amount replaces the one that the operator
    works out."""


class Cache(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(("has(self.size) || has(self.volume)", "set size or volume"))
    )

    size: Size | None = None
    """The most that each pod's copy takes: give twice the state that the pod holds. Without
    `volume`, the pod gets an `emptyDir` of this size, and asks for that much of the node's disk."""
    volume: Name | None = None
    """One of the pod's own volumes, such as a local SSD's, to keep the copy in."""


class Merge(PodSettings):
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


class Serving(PodSettings):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("!(has(self.keys) && self.autoKeys)", "set keys or autoKeys, and not both")
        )
    )

    token_secret: Name
    """A Secret whose key `token` holds the bearer token that clients must send."""
    replicas: int = Field(default=1, ge=0)
    """How many servers run. Each keeps its own copy of the tables on its node's disk."""
    tables: list[str] = Field(default=[])
    """Names or globs of the tensors to serve. Empty means all but optimizer state."""
    step: StepOrTag | None = None
    """A kept step to stay on, or a tag to follow. The default is the newest checkpoint that holds
    no NaN or infinity."""
    keys: dict[str, str] | None = None
    """Maps each table that is looked up by raw id to the tensor that holds its ids."""
    auto_keys: bool = False
    """Finds those tensors for TorchRec's managed-collision tables."""
    workers: int = Field(default=1, ge=1, le=256)
    """The processes that answer in each server. With several, each takes 256Mi more."""
    tls_secret: Name | None = None
    """A Secret of type `kubernetes.io/tls`. With one, the servers speak only HTTPS."""
    host_cache: Size = "256Mi"
    """Each server's memory for cached rows. The pod asks for 768Mi more."""
    cpu: Cpu = "250m"
    """The CPU request of each worker."""
    disk: Size | None = None
    """The node's disk that each server asks for. The default is twice the state's size and 1Gi,
    rounded up to a power of two."""


class Spec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.initFrom) || self.initFrom.matches('^(s3|gs|az)://') "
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
    """The container that trains. The default is the first that has GPUs, else the one that the
    pod names in `kubectl.kubernetes.io/default-container`, else all of them."""
    init_from: Source | None = None
    """Another store, whose newest checkpoint training starts from while this one is empty: a
    URI, read with the same settings, or a folder in the same volume."""
    retention: Retention = Retention()
    """Which checkpoints merges keep. With nothing set, the trainer's policy holds: by default
    the newest five, one an hour for a day and one a day for a week. Tagged checkpoints are kept,
    and so are saves, unless they have the metric `by`."""
    recovery: Recovery = Recovery()
    """How failed pods are healed."""
    sidecar: Sidecar = Sidecar()
    """The injected container. Changes reach new pods only."""
    cache: Cache | None = None
    """Keeps a copy of each pod's state on its node, from which a restarted trainer reads instead
    of the store. Changes reach new pods only."""
    merge: Merge = Merge()
    """The Jobs that fold deltas and collect garbage."""
    serving: Serving | None = None
    """Serves a checkpoint's rows, at the Service `NAME-embeddings:8000`."""
