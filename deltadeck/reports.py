"""The JSON that passes between the operator and the programs that it runs.

The operator never touches the store, so this is all that it knows. Fields may be added, with
defaults: an upgraded operator still reads the sidecars that an older one injected.
"""

import msgspec


class Directives(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a resource asks of its running pods. The sidecar watches a file that holds it."""

    every: str | None = None
    suspend: bool = False
    save_request: str = ""
    """Each new value asks for one kept checkpoint, now."""
    bound: float | None = None
    """How many model sizes a restore may read before a merge is due."""
    stop: bool = False
    """The pod is stopping. The sidecar sets this, never the operator."""
    exit_generation: int = 0
    """Trainers whose lane's generation is at most this exit at once, unsaved: a peer has failed."""
    rollback: tuple[str, int] | None = None
    """A name and a step. A trainer's first restore goes back to that step, once for each name."""


class LaneStatus(msgspec.Struct, frozen=True):
    """One trainer process, as its sidecar sees it. Times are Unix seconds."""

    lane: int
    rank: int
    device: str
    attached: bool
    """Whether the trainer is connected now. A lane stays in the status once it has left."""
    step: int | None = None
    """Steps that the trainer has completed; None until it has restored or stepped."""
    restored_step: int | None = None
    idle_seconds: float = 0.0
    """Time since `step` last moved, or since the trainer attached."""
    interval_seconds: float | None = None
    """The time between checkpoints that the trainer expects now, whatever `every` is given in."""
    durable_step: int | None = None
    durable_time: float | None = None
    pending_bytes: int = 0
    error: str | None = None
    """Why this lane cannot checkpoint now."""
    generation: int = 0
    """Counts the trainers that have attached in this pod, up to this one."""
    attached_seconds: float = 0.0
    stall_seconds: float = 0.0
    """The part of `attached_seconds` that training spent on checkpoints."""
    wanted_arena_bytes: int = 0
    """If the last delta had to wait for room: the size of the whole arena that would hold it."""


class CheckpointSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """One listed checkpoint."""

    step: int
    time: float
    tags: list[str] = []
    kept: bool = False
    finite: bool = True


class SidecarStatus(msgspec.Struct, frozen=True):
    """The reply to `GET /status`. Only the sidecar of rank 0 fills in what concerns the store."""

    lanes: list[LaneStatus] = []
    last_step: int | None = None
    """The newest listed checkpoint: every rank has committed it."""
    last_time: float | None = None
    merge_due: bool = False
    merge_bytes: int = 0
    """About how much a merge would read: a guide to the number of pods for it."""
    model_bytes: int = 0
    chain_bytes: int = 0
    """What a restore of the newest checkpoint reads."""
    error: str | None = None
    """Why the store cannot be read now."""
    checkpoints: list[CheckpointSummary] = []
    """The newest five, and the newest ten that have tags, oldest first."""
    steps: list[int] = []
    """The steps of the newest 10,000 checkpoints, against which a rollback is checked."""
    stored_bytes: int | None = None
    refusal: str | None = None
    """Why the last trainer could not attach, if trying again cannot help."""
    probe_error: str | None = None
    """Why the store failed the start-up probe of the last trainer that tried to attach."""


class StopReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """The termination message of an injected sidecar."""

    step: int | None = None
    """The most steps that a trainer of the pod had completed."""
    durable_step: int | None = None
    """The newest step that every trainer of the pod has stored, or else the one it restored."""
    durable_time: float | None = None
    """When that was stored. None if it was only restored."""
    refusal: str | None = None
    probe_error: str | None = None


class MergeReport(msgspec.Struct, frozen=True):
    """The termination message of a merge pod."""

    published: bool = False
    """False when there was nothing to do, or when another pod of the Job finishes the merge."""
    last_step: int | None = None
    last_time: float | None = None
    folds: int = 0
    written_bytes: int = 0
    deleted_objects: int = 0
    collect_after: float | None = None
    """Unix time from which another merge would delete what is now in its grace period."""
    error: str | None = None
    checkpoints: list[CheckpointSummary] = []
    stored_bytes: int | None = None
