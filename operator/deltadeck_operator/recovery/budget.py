"""When a failed workload may start again: the limits on restarts, and the wait between them."""

from datetime import datetime, timedelta

from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.spec import Recovery
from deltadeck_operator.api.status import Status


def backoff(doublings: int, longest: float) -> timedelta:
    """Ten seconds, doubled that many times."""
    return timedelta(seconds=min(10 * 2 ** min(doublings, 20), longest))


def spent_limit(limits: Recovery, status: Status) -> str | None:
    """The field whose limit forbids the restart that is due. Raising it lets the restart go on."""
    if status.recovery.cause is None:
        return None
    if status.restarts >= limits.max_restarts:
        return "maxRestarts"
    if status.recovery.failures_without_progress > limits.max_restarts_without_progress:
        return "maxRestartsWithoutProgress"
    return None


def may_restart(limits: Recovery, status: Status, now: datetime) -> bool:
    """The first failure after progress is healed at once. Later ones wait longer each time."""
    record = status.recovery
    if spent_limit(limits, status):
        return False
    if record.cause is None or record.failed_at is None or record.failures_without_progress < 2:
        return True
    return now >= record.failed_at + backoff(record.failures_without_progress - 2, 300)


def must_wait(
    limits: Recovery, status: Status, workload: str, pods: list[Pod], now: datetime
) -> bool:
    """Whether a new pod of this workload has to be held back.

    One that started beside its stopping predecessors would miss their last save, or would join
    their dying process group.
    """
    record = status.recovery
    if any(
        pod.live and not pod.gated and (pod.deleting or pod.uid in record.retired) for pod in pods
    ):
        return True
    return workload == record.workload and not may_restart(limits, status, now)
