"""When a failed workload may start again: the limits on restarts, and the wait between them."""

from datetime import datetime, timedelta

from deltadeck_operator.api import workloads
from deltadeck_operator.api.actions import Action, Announce
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.spec import Recovery
from deltadeck_operator.api.status import RecoveryStatus, Status, has_checkpointed
from deltadeck_operator.recovery.failures import Failure, Way


def count_failure(status: Status, failure: Failure, now: datetime) -> list[Action]:
    record = status.recovery
    record.cause, record.orderly = failure.description, failure.way is Way.STOPPED
    record.failed_at, record.failed_step = now, status.last_step
    record.crashed, record.store_blamed = failure.way is Way.CRASHED, False
    record.failures_without_progress += 1
    record.early_crashes += record.crashed and not has_checkpointed(status)
    return [Announce("TrainerFailed", failure.description, warning=True)]


def blame_store(record: RecoveryStatus) -> None:
    """Takes the last failure off the limits. The sidecar may tell of the store only after it."""
    if record.failures_without_progress and not record.store_blamed:
        record.store_blamed = True
        record.store_failures += 1
        record.early_crashes -= record.crashed and record.early_crashes > 0


def forget_failures(record: RecoveryStatus) -> None:
    record.failures_without_progress = record.store_failures = 0


def count_restart(status: Status) -> list[Action]:
    """Closes the open failure, if there is one."""
    record = status.recovery
    cause, record.cause, record.restarting_since = record.cause, None, None
    if cause is None:
        return []
    status.restarts += 1
    workload = workloads.describe(record.workload)
    return [Announce("Restarted", f"Restart {status.restarts} of {workload}, after {cause}")]


def backoff(doublings: int, longest: float) -> timedelta:
    """Ten seconds, doubled that many times."""
    return timedelta(seconds=min(10 * 2 ** min(doublings, 20), longest))


def given_up(limits: Recovery, status: Status) -> str | None:
    """Why the restart that is due is not made. Raising a limit lets it go on."""
    record = status.recovery
    if record.cause is None:
        return None
    failures = record.failures_without_progress - record.store_failures
    early_crashes = 0 if has_checkpointed(status) else record.early_crashes
    spent = {
        "maxRestarts": status.restarts >= limits.max_restarts,
        "maxRestartsWithoutProgress": failures > limits.max_restarts_without_progress,
        "maxRestartsBeforeCheckpoint": early_crashes > limits.max_restarts_before_checkpoint,
    }
    limit = next((name for name in spent if spent[name]), None)
    return record.futile or (limit and f"recovery.{limit} allows no restart after {record.cause}")


def may_restart(limits: Recovery, status: Status, now: datetime) -> bool:
    """The first failure after progress is healed at once. Later ones wait longer each time."""
    record = status.recovery
    if given_up(limits, status):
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
