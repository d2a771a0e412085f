"""The questions that we ask of a training pod."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from deltadeck_operator.api import names
from deltadeck_operator.api.names import Manifest

_KUBELET_SLACK = timedelta(seconds=30)


def dig(manifest: Any, *path: str) -> Any:
    """A nested field, or None where any level of it is missing."""
    for key in path:
        manifest = (manifest or {}).get(key)
    return manifest


def named(items: list[Manifest] | None, name: str, key: str = "name") -> Manifest:
    """The item of that name in a list, or an empty one."""
    return next((item for item in items or [] if item[key] == name), {})


@dataclass(frozen=True)
class Pod:
    body: Manifest
    gone: bool = False
    """The pod has been deleted, and this is the last that was seen of it."""

    @property
    def name(self) -> str:
        """Empty at admission, for a pod with `generateName`."""
        return str(self.body["metadata"].get("name", ""))

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def spec(self) -> Manifest:
        return dict(self.body["spec"])

    @property
    def labels(self) -> dict[str, str]:
        return dig(self.body, "metadata", "labels") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return dig(self.body, "metadata", "annotations") or {}

    @property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.body["metadata"]["creationTimestamp"])

    @property
    def owner(self) -> Manifest:
        """The reference to its controller. Empty for a bare pod."""
        owners = dig(self.body, "metadata", "ownerReferences") or []
        return next((owner for owner in owners if owner.get("controller")), {})

    @property
    def workload(self) -> str:
        return self.annotations.get(names.WORKLOAD, "")

    @property
    def sidecar(self) -> Manifest:
        return named(self.spec.get("initContainers"), names.SIDECAR)

    @property
    def injected(self) -> bool:
        return bool(self.sidecar and self.workload)

    @property
    def phase(self) -> str:
        return dig(self.body, "status", "phase") or "Pending"

    @property
    def live(self) -> bool:
        """Whether anything in it runs, or may yet."""
        return not self.gone and self.phase not in ("Succeeded", "Failed")

    @property
    def deleting(self) -> bool:
        return self.gone or "deletionTimestamp" in self.body["metadata"]

    @property
    def gated(self) -> bool:
        return bool(named(self.spec.get("schedulingGates"), names.GATE))

    def condition(self, kind: str) -> Manifest:
        return named(dig(self.body, "status", "conditions"), kind, "type")

    @property
    def disrupted(self) -> bool:
        """Whether the cluster is taking it away: an eviction, a preemption or a lost node."""
        return self.condition("DisruptionTarget").get("status") == "True"

    def abandoned(self, now: datetime, answers: bool) -> bool:
        """Whether it is being deleted on a node that will never confirm it."""
        if not (self.live and self.deleting) or answers:
            return False
        # The kubelet sets both conditions. The node controller, in its absence, only the first.
        states = [self.condition(kind).get("status") for kind in ("Ready", "ContainersReady")]
        tainted = self.condition("DisruptionTarget").get("reason") == "DeletionByTaintManager"
        deadline = datetime.fromisoformat(self.body["metadata"]["deletionTimestamp"])
        return (tainted and states == ["False", "True"]) or now > deadline + _KUBELET_SLACK

    @property
    def trainer(self) -> Manifest:
        return named(self.spec["containers"], self.annotations.get(names.CONTAINER, ""))

    @property
    def _trainer_status(self) -> Manifest:
        return named(dig(self.body, "status", "containerStatuses"), self.trainer.get("name", ""))

    @property
    def running_since(self) -> datetime | None:
        """When the trainer's container started, if it runs."""
        started = dig(self._trainer_status, "state", "running", "startedAt")
        return datetime.fromisoformat(started) if started else None

    @property
    def succeeded(self) -> bool:
        """Whether the trainer is done for good. The pod's phase follows once the sidecar exits."""
        code = dig(self._trainer_status, "state", "terminated", "exitCode")
        done = code == 0 and self.spec.get("restartPolicy") != "Always"
        return (done or self.phase == "Succeeded") and not self.deleting

    @property
    def crash(self) -> Manifest:
        """The trainer's last exit, if that was a failure. It may be running again by now."""
        status = self._trainer_status
        last = dig(status, "state", "terminated") or dig(status, "lastState", "terminated")
        return last if last and last["exitCode"] else {}

    @property
    def crash_id(self) -> str:
        """Tells one crash from the next. `restartCount` moves only after the kubelet's backoff."""
        return str(self.crash.get("containerID", "unknown") if self.crash else "")[-12:]

    @property
    def status_url(self) -> str | None:
        address = dig(self.body, "status", "podIP")
        port = named(self.sidecar.get("ports"), names.SIDECAR).get("containerPort")
        if not (self.live and address and port):
            return None
        return f"http://{f'[{address}]' if ':' in address else address}:{port}/status"
