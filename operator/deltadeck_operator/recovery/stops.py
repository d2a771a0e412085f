"""Gathers what the sidecars of stopped pods report, and says which step was saved."""

from datetime import UTC, datetime

from deltadeck.reports import StopReport
from deltadeck_operator.api.actions import Action, Announce
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.status import RecoveryStatus, Status, Stop, note_checkpoint


def await_reports(record: RecoveryStatus, uids: list[str], pods: dict[str, Pod]) -> None:
    """Call once these pods have stopped being members."""
    started = [uid for uid in uids if uid not in pods or pods[uid].phase != "Pending"]
    if started and (record.stop is None or record.stop.announced):
        record.stop = Stop()
    if record.stop and not record.stop.announced:
        record.stop.waiting += started
        record.stop.partial = bool(record.members)


def awaited_reports(record: RecoveryStatus, pods: dict[str, Pod]) -> list[StopReport]:
    """The reports that have come and are not gathered yet."""
    waiting = [pods[uid] for uid in (record.stop.waiting if record.stop else []) if uid in pods]
    return [report for pod in waiting if (report := pod.stop_report)]


def gather_reports(status: Status, pods: dict[str, Pod]) -> list[Action]:
    """Returns the event that tells of the stop, once every pod has ended."""
    record, stop = status.recovery, status.recovery.stop
    if stop is None or stop.announced:
        return []
    for uid in list(stop.waiting):
        pod = pods.get(uid)
        if not (pod and pod.live):
            stop.waiting.remove(uid)
            _add(stop, pod.stop_report if pod else None)
    if stop.waiting or record.finished_owner:
        return []
    stop.announced = True
    # Ranks commit the same steps in order, so the least of all ranks' is a whole checkpoint.
    if not (stop.partial or stop.unreported):
        note_checkpoint(status, stop.saved_step, stop.saved_at)
    return [_announcement(stop, status.last_step)]


def lost_steps(stop: Stop) -> str | None:
    """Says how many steps were not saved, if any were not."""
    if stop.step is None or stop.saved_step is None or stop.step <= stop.saved_step:
        return None
    lost = stop.step - stop.saved_step
    return f"stopped at step {stop.step}; {lost} step(s) after {stop.saved_step} were not saved"


def _add(stop: Stop, report: StopReport | None) -> None:
    if report is None:
        stop.unreported = True
    elif report.step is not None:
        stop.step, saved = max(stop.step or 0, report.step), report.durable_step or 0
        if stop.saved_step is None or saved < stop.saved_step:
            time = report.durable_time
            stop.saved_step = saved
            stop.saved_at = datetime.fromtimestamp(time, UTC) if time else None


def _announcement(stop: Stop, last_step: int | None) -> Announce:
    if stop.unreported:
        newest = "none" if last_step is None else f"step {last_step}"
        message = f"a pod stopped without a report; the newest checkpoint known is {newest}"
        return Announce("StopUnreported", message, warning=True)
    if lost := lost_steps(stop):
        return Announce("StepsLost", f"training {lost}", warning=True)
    if not stop.step:
        return Announce("Stopped", "training stopped before its first step")
    return Announce("Stopped", f"training stopped at step {stop.step}, which is saved")
