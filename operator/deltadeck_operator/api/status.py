"""What the operator reports of a DeltaCheckpoint, and all that it remembers between passes."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from deltadeck_operator.api.fields import Model, Opaque

_STALLED_AFTER = 3


class Condition(Model):
    type: str
    """`Ready`, `Protected`, `Stalled`, `Merged`, `Serving` or `ServingCurrent`."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one word."""
    message: str = ""
    """Why, in a sentence."""
    last_transition_time: datetime | None = None
    """When `status` last changed."""
    observed_generation: int | None = None
    """The generation that this was found for."""


class Checkpoint(Model):
    step: int
    """The steps that had been completed."""
    time: datetime
    """When it was taken."""
    tags: list[str] | None = None
    """The tags that point at it."""
    kept: bool = False
    """Whether retention leaves it alone."""
    finite: bool = True
    """Whether it is free of NaNs and infinities."""


class Stop(Model):
    waiting: list[str] = Field(default_factory=list)
    """The uids of the stopping pods whose sidecars have not reported yet."""
    step: int | None = None
    """The most steps that a trainer had completed."""
    saved_step: int | None = None
    """The newest step that every pod has stored."""
    saved_at: datetime | None = None
    """When that step was stored."""
    unreported: bool = False
    """Whether a pod went without a report."""
    partial: bool = False
    """Whether other pods of the workload stayed."""
    announced: bool = False
    """Whether the event that tells of this stop has been made."""


class Rollback(Model):
    request: str = ""
    """The value of the annotation that was last acted on."""
    asked_at: datetime | None = None
    """When it was first seen, until it has been accepted or refused."""
    number: int = 0
    """How many rollbacks have been accepted."""
    step: int | None = None
    """The step that the request stands for, unless it was refused."""


class RecoveryStatus(Model):
    workload: str = ""
    """The workload that uses the resource."""
    revision: str = ""
    """The revision of its newest pod, in a Deployment or StatefulSet."""
    image: str | None = None
    """The image of its sidecars and merges."""
    trainer_image: str | None = None
    """The trainer's image. When this changes, `image` becomes the operator's current one."""
    began: datetime | None = None
    """When the first pod of that revision was created."""
    since: datetime | None = None
    """When its newest pod was created."""
    members: dict[str, str] = Field(default_factory=dict)
    """The uids of the pods that train now, each with its last crash that was dealt with."""
    retired: list[str] = Field(default_factory=list)
    """The uids of pods that failed, or that were stopped because a peer did."""
    cause: str | None = None
    """The failure that no restart has followed yet."""
    orderly: bool = False
    """Whether that failure was a request to stop, which lets every rank save."""
    restarting_since: datetime | None = None
    """While a group restarts in place: trainers that attached before this time have to exit."""
    failed_at: datetime | None = None
    """When the last failure was seen."""
    failed_step: int | None = None
    """The newest checkpoint then."""
    failures_without_progress: int = 0
    """Failures since the last new checkpoint."""
    store_failures: int = 0
    """How many of those came while the store was failing. They count toward no limit."""
    store_blamed: bool = False
    """Whether the last failure is one of those."""
    early_crashes: int = 0
    """Crashes before the workload's first checkpoint, while the store was well."""
    crashed: bool = False
    """Whether the last failure was a crash."""
    futile: str | None = None
    """Why a restart cannot help."""
    finished_owner: str | None = None
    """The uid of the owner of a pod that succeeded while its peers trained on."""
    completed: bool = False
    """Whether every pod has succeeded."""
    stop: Stop | None = None
    """What is known of the pods that stopped last."""


class MergeStatus(Model):
    finished: int = 0
    """The number of the last merge Job that ended."""
    finished_at: datetime | None = None
    """When it ended."""
    failures: int = 0
    """Merges that have failed in a row."""
    error: str | None = None
    """Why the last one failed."""
    pending_bytes: int = 0
    """About how much the next merge reads."""
    owed: bool = False
    """Whether a last merge is still to run when training ends."""
    collect_after: datetime | None = None
    """When a merge can delete what is in its grace period."""
    waiting_since: datetime | None = None
    """Since when a merge has been waiting to start."""
    blind_since: datetime | None = None
    """Since when no sidecar has said whether a merge is due."""
    pod: Opaque | None = None
    """The service account, user and tolerations that our pods take from the trainer's."""
    pod_labels: dict[str, str] = Field(default_factory=dict)
    """The labels by which a cloud gives the trainer its identity."""
    seccomp: bool = True
    """Whether the trainer has a seccomp profile. If not, the cluster may forbid ours one."""


class Status(Model):
    observed_generation: int | None = None
    """The generation that the operator last acted on."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The state of the resource, for `kubectl wait`."""
    last_step: int | None = None
    """The step of the newest checkpoint."""
    last_checkpoint_time: datetime | None = None
    """When that was taken."""
    checkpoints: list[Checkpoint] = Field(default_factory=list)
    """The newest five checkpoints and the newest ten that have tags, oldest first. Each has `step`,
    `time`, `tags`, `kept` and `finite`. A sidecar or a merge reports them, so a tag that is set
    after the last merge does not show."""
    stored_bytes: int | None = None
    """What the store holds."""
    state_bytes: int | None = None
    """The size of the training state."""
    stalled_percent: float | None = None
    """The share of its time that the slowest rank has spent on checkpoints, since it started."""
    needed_arena: str | None = None
    """If training waits for room in the arena: the `sidecar.arena` that would end that."""
    served_step: int | None = None
    """The oldest step that a server answers from."""
    rollback: Rollback = Field(default_factory=Rollback)
    """The operator's record of rollbacks."""
    restarts: int = 0
    """How often the current workload has been restarted."""
    recovery: RecoveryStatus = Field(default_factory=RecoveryStatus)
    """The operator's record of the workload."""
    merge: MergeStatus = Field(default_factory=MergeStatus)
    """The operator's record of merges."""


def note_checkpoint(status: Status, step: int | None, taken: datetime | None) -> None:
    """Keeps the newest by time, not by step: after a rollback the newest has a lower step."""
    if step is not None and taken and taken >= (status.last_checkpoint_time or taken):
        status.last_step, status.last_checkpoint_time = step, taken


def has_checkpointed(status: Status) -> bool:
    """Whether the current workload has made a checkpoint, and not only found one."""
    began, taken = status.recovery.began, status.last_checkpoint_time
    return taken is not None and (began is None or taken >= began)


def stalled(status: Status) -> bool:
    """Whether the workload keeps failing with no new checkpoint in between."""
    return status.recovery.failures_without_progress >= _STALLED_AFTER
