"""Everything that a decision about one resource may depend on."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec

from deltadeck.reports import LaneStatus, MergeReport, SidecarStatus
from deltadeck_operator.api.actions import Kind
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.resource import Resource


class ServerStatus(msgspec.Struct, frozen=True, rename="camel"):
    """An embedding server's reply to `GET /v2/health/status`."""

    step: int | None = None
    non_finite: int | None = None
    """The newest step, while the server refuses it for a NaN or an infinity."""
    failing: bool = False
    """Whether the server's last refresh failed."""


@dataclass(frozen=True)
class Policies:
    """The objects by which a namespace bounds what its containers ask for."""

    limit_ranges: list[Manifest] = field(default_factory=list)
    quotas: list[Manifest] = field(default_factory=list)


@dataclass(frozen=True)
class Observed:
    resource: Resource
    now: datetime
    pods: list[Pod] = field(default_factory=list)
    """The pods that carry the resource's label, and the last state of those deleted lately."""
    replies: dict[str, SidecarStatus] = field(default_factory=dict)
    """By pod uid, from the sidecars that answer."""
    templates: list[Manifest] = field(default_factory=list)
    """Bare pods that are waiting to be created again."""
    merge_jobs: list[Manifest] = field(default_factory=list)
    merge_reports: list[MergeReport] = field(default_factory=list)
    """From the pods of the merge Job that has just ended, oldest first."""
    serving: dict[Kind, Manifest] = field(default_factory=dict)
    """The embedding server's Deployment and Service, if they exist."""
    jobs: dict[str, Manifest] = field(default_factory=dict)
    """By uid, the Jobs that own training pods. One that has been deleted is missing."""
    heard: dict[str, datetime] = field(default_factory=dict)
    """When each of `replies` came."""
    servers: list[ServerStatus] = field(default_factory=list)
    """From the embedding servers that answer."""
    policies: Policies = field(default_factory=Policies)

    def lanes(self, pod: Pod) -> list[LaneStatus]:
        """The trainer processes that are attached in a pod."""
        return [lane for lane in self.replies.get(pod.uid, SidecarStatus()).lanes if lane.attached]

    def attached_at(self, pod: Pod) -> datetime | None:
        """When the pod's trainers attached to its sidecar, if they are attached."""
        lanes = self.lanes(pod)
        if not lanes:
            return None
        if not lanes[0].generation:  # An older sidecar does not say.
            return pod.running_since
        ago = timedelta(seconds=max(lane.attached_seconds for lane in lanes))
        return self.heard.get(pod.uid, self.now) - ago

    def job_of(self, pod: Pod) -> Manifest | None:
        return self.jobs.get(pod.owner.get("uid", ""))

    @property
    def store(self) -> SidecarStatus:
        """The newest word on the store. Across a restart, two sidecars may speak for rank 0."""
        return max(self.replies.values(), key=lambda r: r.last_time or 0, default=SidecarStatus())
