"""Copies what sidecars and merges report of the store and the trainers into the status."""

from datetime import UTC, datetime

from deltadeck.reports import MergeReport, SidecarStatus
from deltadeck_operator.api.actions import Action, Announce
from deltadeck_operator.api.fields import size
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.status import Checkpoint, Status, note_checkpoint
from deltadeck_operator.specs.sidecar import arena_of
from deltadeck_operator.specs.sizing import MIB, power_of_two

_LISTED = 15


def note_store(status: Status, report: SidecarStatus | MergeReport) -> None:
    """An older release's report lacks the list and the size, and leaves them as they are."""
    if report.last_time is not None:
        note_checkpoint(status, report.last_step, datetime.fromtimestamp(report.last_time, UTC))
    if report.checkpoints:
        status.checkpoints = [
            Checkpoint(
                step=found.step,
                time=datetime.fromtimestamp(round(found.time), UTC),
                tags=found.tags or None,
                kept=found.kept,
                finite=found.finite,
            )
            for found in report.checkpoints[-_LISTED:]
        ]
    if report.stored_bytes is not None:
        status.stored_bytes = report.stored_bytes


def note_figures(observed: Observed, status: Status) -> list[Action]:
    """Returns an event when training begins to wait for room in the arena."""
    note_store(status, observed.store)
    status.state_bytes = observed.store.model_bytes or status.state_bytes
    served = (server.step for server in observed.servers if server.step is not None)
    status.served_step = min(served, default=None)
    pods = [pod for pod in observed.pods if pod.live and pod.injected and observed.lanes(pod)]
    lanes = [lane for pod in pods for lane in observed.lanes(pod) if lane.attached_seconds]
    # The share moves all the time. With each checkpoint, the status is written anyway.
    if lanes and status.last_step != observed.resource.status.last_step:
        share = max(lane.stall_seconds / lane.attached_seconds for lane in lanes)
        status.stalled_percent = round(100 * min(share, 1), 2)
    if not lanes:
        return []
    before = size(status.needed_arena) if status.needed_arena else 0
    wanted = max(before, *(lane.wanted_arena_bytes for lane in lanes))
    if wanted <= min(arena_of(pod.sidecar) for pod in pods):
        status.needed_arena = None
    elif wanted > before:
        status.needed_arena = f"{power_of_two(wanted) // MIB}Mi"
        advice = f"set sidecar.arena to {status.needed_arena}, which new pods then get"
        return [Announce("ArenaTooSmall", f"training waits for uploads; {advice}", warning=True)]
    return []
