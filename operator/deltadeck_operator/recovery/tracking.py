"""Follows a workload's pods from one attempt to the next.

The pods of the current attempt are its *members*. When one fails, the group restarts in place or
all its pods are *retired* together, so that peers which crash in sympathy are no further failures.
The restart is counted when the new attempt begins, so that a deleted workload counts none.
"""

from deltadeck.reports import SidecarStatus, StopReport
from deltadeck_operator.api import workloads
from deltadeck_operator.api.actions import Action
from deltadeck_operator.api.jobs import suspended
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, image_of
from deltadeck_operator.api.status import RecoveryStatus, Status
from deltadeck_operator.recovery import budget, in_place, stops
from deltadeck_operator.recovery.failures import (
    Failure,
    Way,
    disappearance,
    ended_on_purpose,
    failure_of,
)
from deltadeck_operator.recovery.rollback import decide_rollback

_PEERS_FINISHED = (
    "{}, after its peers had succeeded. They do not run again, so its replacement would wait for "
    "them for ever; apply the workload again to resume from the newest checkpoint"
)


def pods_of_workload(observed: Observed, status: Status) -> list[Pod]:
    return [p for p in observed.pods if p.injected and p.workload == status.recovery.workload]


def track(observed: Observed, status: Status) -> list[Action]:
    """Brings `status` up to date with the pods, and returns the events that tell of it."""
    _follow_workload(observed, status)
    return _Pass(observed, status).run()


def _follow_workload(observed: Observed, status: Status) -> None:
    record = status.recovery
    # Pods that ended before the newest one that we know of are history, whoever owns them.
    current = [
        pod
        for pod in observed.pods
        if pod.injected and not pod.gone
        if pod.live or record.since is None or pod.created > record.since
    ]
    if not current:
        return
    newest = max(current, key=lambda pod: (pod.live, pod.created))
    if newest.workload != record.workload:
        began = min(pod.created for pod in current if pod.workload == newest.workload)
        status.recovery = record = RecoveryStatus(workload=newest.workload, began=began)
        status.restarts = 0
    elif newest.revision != record.revision:
        # The user has changed the program, so its failures so far say nothing of the next.
        _start_afresh(record)
        record.began = newest.created
    record.since, record.revision = newest.created, newest.revision
    record.image, record.trainer_image = newest.sidecar["image"], image_of(newest.trainers)


def _start_afresh(record: RecoveryStatus) -> None:
    budget.forget_failures(record)
    record.early_crashes = 0
    record.cause = record.futile = record.restarting_since = None


def _owner(pod: Pod) -> str:
    return str(pod.owner.get("uid", "none"))


class _Pass:
    """One look at the pods of the current workload."""

    def __init__(self, observed: Observed, status: Status) -> None:
        self.observed, self.status, self.record = observed, status, status.recovery
        self.pods = {pod.uid: pod for pod in pods_of_workload(observed, status)}
        self.events: list[Action] = []

    @property
    def members(self) -> list[Pod]:
        return [self.pods[uid] for uid in self.record.members if uid in self.pods]

    def run(self) -> list[Action]:
        record = self.record
        record.retired = [uid for uid in record.retired if uid in self.pods]
        if self.status.last_step != record.failed_step:
            budget.forget_failures(record)
        if not (record.retired or record.workload.startswith("Job/")):
            record.futile = None  # Such a workload keeps its name when it is applied again.
        self._admit_members()
        if failures := self._find_failures():
            self._handle(failures)
        self._hear_sidecars()
        self._roll_back()
        self._follow_restart()
        if record.finished_owner not in set(map(_owner, self.members)):
            record.finished_owner = None
        return self.events + stops.gather_reports(self.status, self.pods)

    def _admit_members(self) -> None:
        record = self.record
        known = {*record.members, *record.retired}
        new = [p for p in self.pods.values() if not (p.uid in known or p.gated or p.deleting)]
        if record.members or record.completed or record.failed_at or record.stop:
            # A pod that has succeeded is news only if the whole run passed while we were away.
            before = self.observed.resource.status.recovery.since
            new = [pod for pod in new if not pod.succeeded or not before or pod.created > before]
        if new:
            record.members |= {pod.uid: "" for pod in new}
            record.completed = False
            self.status.merge.owed = True
            if record.restarting_since is None:
                self.events += budget.count_restart(self.status)

    def _find_failures(self) -> dict[str, Failure]:
        """The members that have failed. Those that have ended for good stop being members."""
        record, failures = self.record, {}
        for uid, known_crash in list(record.members.items()):
            pod = self.pods.get(uid)
            if pod is None:
                failures[uid] = disappearance(self.observed)
            elif pod.succeeded:
                del record.members[uid]
                stops.await_reports(record, [uid], self.pods)
                record.completed, record.finished_owner = not record.members, _owner(pod)
                if record.completed:  # It may have restarted and finished between two passes.
                    self.events += budget.count_restart(self.status)
            elif ended_on_purpose(pod):
                self._retire([uid])
            elif failure := failure_of(pod, known_crash, self.observed):
                if not workloads.is_outgoing(pod, record.revision):
                    failures[uid] = failure
                elif pod.deleting or not pod.live:
                    self._retire([uid])
        return failures

    def _handle(self, failures: dict[str, Failure]) -> None:
        record, observed = self.record, self.observed
        first = min(failures.values(), key=lambda failure: failure.blame)
        group = [pod for pod in self.members if not workloads.is_outgoing(pod, record.revision)]
        self._count(failures, first, group)
        crashed = [pod for pod in group if pod.uid in failures and failures[pod.uid].crash]
        record.members |= {pod.uid: pod.crash_id for pod in crashed}
        self._retire(self._leaving(failures, first, group))
        staying = [pod for pod in group if pod.uid in record.members and pod.restarts_containers]
        if staying and record.cause:
            times = [in_place.broken_at(f.crash, observed.now) for f in failures.values()]
            record.restarting_since = max(filter(None, [*times, record.restarting_since]))
        self._hear_sidecars()
        # No group has to form again after these, so nothing else would tell that they are over.
        alone = len(failures) == len(group) == len(staying) == len(crashed) == 1
        if (alone or any(map(workloads.in_ray, group))) and not self._given_up():
            self.events += budget.count_restart(self.status)

    def _count(self, failures: dict[str, Failure], first: Failure, group: list[Pod]) -> None:
        """Opens a failure, unless these belong to the open one or were intended."""
        record, since = self.record, self.record.restarting_since
        if since and not all(in_place.in_sympathy(f.crash, since) for f in failures.values()):
            self.events += budget.count_restart(self.status)
        if any(self._outlived_peers(pod, first) for pod in group if pod.uid in failures):
            record.futile = _PEERS_FINISHED.format(first.description)
        elif record.cause is None and first.way is Way.INTENDED:
            record.orderly = True
            return
        if record.cause is None:
            self.events += budget.count_failure(self.status, first, self.observed.now)

    def _leaving(self, failures: dict[str, Failure], first: Failure, group: list[Pod]) -> list[str]:
        """The uids of the pods that do not restart in place."""
        # A kubelet restarts a lone trainer, whatever its Job's rules are.
        lone = len(self.record.members) == 1
        able = {
            pod.uid
            for pod in group
            if in_place.can_stay(pod, self.observed)
            or (lone and pod.live and pod.restarts_containers)
        }
        failed = [uid for uid in failures if not (failures[uid].crash and uid in able)]
        peers = [pod.uid for pod in group if pod.uid not in failed]
        if first.way is Way.STALLED:
            return failed + peers
        if any(map(workloads.restarts_its_own_group, group)):
            return failed
        return failed if first.way is not Way.INTENDED and able >= set(peers) else failed + peers

    def _outlived_peers(self, pod: Pod, failure: Failure) -> bool:
        """Whether the pod would come back with no peers. One that is cleaned up does not."""
        returns = failure.way is not Way.INTENDED or suspended(self.observed.job_of(pod) or {})
        ours = not workloads.restarts_its_own_group(pod)
        return ours and returns and _owner(pod) == self.record.finished_owner

    def _hear_sidecars(self) -> None:
        """Takes in what sidecars know of why their trainers could not start."""
        replies = [reply for uid, reply in self.observed.replies.items() if uid in self.pods]
        reports: list[SidecarStatus | StopReport] = [*replies]
        reports += stops.awaited_reports(self.record, self.pods)
        if any(report.probe_error for report in reports) or any(r.error for r in replies):
            budget.blame_store(self.record)
        if refusal := next(filter(None, (report.refusal for report in reports)), None):
            self.record.futile = refusal[:1000]

    def _roll_back(self) -> None:
        if event := decide_rollback(self.observed, self.status):
            self.events.append(event)
            if not event.warning:
                _start_afresh(self.record)
                self.record.orderly = True
                self._retire(list(self.record.members))

    def _follow_restart(self) -> None:
        record, observed = self.record, self.observed
        if self._given_up():
            ours = (pod for pod in self.members if not workloads.restarts_its_own_group(pod))
            self._retire([p.uid for p in ours if not workloads.is_outgoing(p, record.revision)])
        if record.restarting_since is None:
            return
        if in_place.is_saving(observed, record):
            record.restarting_since = observed.now
        elif in_place.has_formed(self.members, observed, record.restarting_since):
            self.events += budget.count_restart(self.status)
        elif stuck := in_place.overdue(self.members, observed, record.restarting_since):
            record.orderly, record.restarting_since = False, observed.now
            self._retire([pod.uid for pod in stuck])

    def _given_up(self) -> bool:
        return bool(budget.given_up(self.observed.resource.spec.recovery, self.status))

    def _retire(self, uids: list[str]) -> None:
        record = self.record
        heads = {pod.uid for pod in self.members if workloads.is_running_ray_head(pod)}
        uids = [uid for uid in uids if uid not in heads]
        record.members = {uid: crash for uid, crash in record.members.items() if uid not in uids}
        record.retired += [uid for uid in uids if uid in self.pods]
        stops.await_reports(record, uids, self.pods)
        if not record.members:
            record.restarting_since = None
