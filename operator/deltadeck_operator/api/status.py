"""What the operator reports of a DeltaCheckpoint, and all that it remembers between passes."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from deltadeck_operator.api.fields import Model

_STALLED_AFTER = 3
_Opaque = Annotated[
    dict[str, Any], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]


class Condition(Model):
    type: str
    """`Ready`, `Protected`, `Stalled`, `Merged` or `Serving`."""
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


class RecoveryStatus(Model):
    workload: str = ""
    """The workload that uses the resource."""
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
    failed_at: datetime | None = None
    """When the last failure was seen."""
    failed_step: int | None = None
    """The newest checkpoint then."""
    failures_without_progress: int = 0
    """Failures since the last new checkpoint."""
    completed: bool = False
    """Whether training ended well."""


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
    pod: _Opaque | None = None
    """The service account, user and tolerations that our pods take from the trainer's."""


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
    restarts: int = 0
    """How often the current workload has been restarted."""
    recovery: RecoveryStatus = Field(default_factory=RecoveryStatus)
    """The operator's record of the workload."""
    merge: MergeStatus = Field(default_factory=MergeStatus)
    """The operator's record of merges."""


def stalled(status: Status) -> bool:
    return status.recovery.failures_without_progress >= _STALLED_AFTER
