"""Everything that a decision about one resource may depend on."""

from dataclasses import dataclass, field
from datetime import datetime

from deltadeck.reports import LaneStatus, MergeReport, SidecarStatus
from deltadeck_operator.api.actions import Kind
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.resource import Resource


@dataclass(frozen=True)
class Observed:
    resource: Resource
    now: datetime
    pods: list[Pod] = field(default_factory=list)
    """Those that carry the resource's label, and those deleted since the last pass."""
    replies: dict[str, SidecarStatus] = field(default_factory=dict)
    """By pod uid, from the sidecars that answer."""
    templates: list[Manifest] = field(default_factory=list)
    """Bare pods that are waiting to be created again."""
    merge_jobs: list[Manifest] = field(default_factory=list)
    merge_reports: list[MergeReport] = field(default_factory=list)
    """From the pods of the merge Job that has just ended, oldest first."""
    serving: dict[Kind, Manifest] = field(default_factory=dict)
    """The embedding server's Deployment and Service, if they exist."""

    def lanes(self, pod: Pod) -> list[LaneStatus]:
        """The trainer processes that are attached in a pod."""
        return [lane for lane in self.replies.get(pod.uid, SidecarStatus()).lanes if lane.attached]

    @property
    def store(self) -> SidecarStatus:
        """The newest word on the store. Across a restart, two sidecars may speak for rank 0."""
        return max(self.replies.values(), key=lambda r: r.last_time or 0, default=SidecarStatus())
