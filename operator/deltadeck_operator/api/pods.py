"""The questions that we ask of a training pod."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec

from deltadeck.reports import StopReport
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


def image_of(containers: list[Manifest]) -> str:
    return ",".join(container.get("image", "") for container in containers)


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


@dataclass(frozen=True)
class Crash:
    """A container's exit with an error."""

    container: str
    id: str
    """Tells one crash from the next. `restartCount` moves only after the kubelet's backoff."""
    code: int
    out_of_memory: bool
    started: datetime | None
    ended: datetime | None


def _last_crash(statuses: list[Manifest]) -> Crash | None:
    """The newest failed exit among these containers, which may be running again by now."""
    exits = [
        (status["name"], last)
        for status in statuses
        if (last := dig(status, "state", "terminated") or dig(status, "lastState", "terminated"))
        if last["exitCode"]
    ]
    if not exits:
        return None
    name, last = max(exits, key=lambda exit: exit[1].get("finishedAt") or "")
    times = _time(last.get("startedAt")), _time(last.get("finishedAt"))
    out_of_memory = last.get("reason") == "OOMKilled"
    return Crash(
        name, last.get("containerID", "unknown")[-12:], last["exitCode"], out_of_memory, *times
    )


def _exited_well(status: Manifest) -> bool:
    return bool(dig(status, "state", "terminated", "exitCode") == 0)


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
    def revision(self) -> str:
        """Tells one rollout of a Deployment or StatefulSet from the next."""
        labels = self.labels
        return labels.get("pod-template-hash") or labels.get("controller-revision-hash", "")

    @property
    def restarts_containers(self) -> bool:
        return self.spec.get("restartPolicy") != "Never"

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
    def trainers(self) -> list[Manifest]:
        """The containers that are connected to the sidecar: one, unless the pod leaves it open."""
        wanted = self.annotations.get(names.CONTAINER, "").split(",")
        return [container for container in self.spec["containers"] if container["name"] in wanted]

    @property
    def trainer(self) -> Manifest:
        return next(iter(self.trainers), {})

    def _statuses(self, containers: list[Manifest]) -> list[Manifest]:
        found = dig(self.body, "status", "containerStatuses")
        return [named(found, container["name"]) for container in containers]

    @property
    def running_since(self) -> datetime | None:
        """When the trainer's container started, if it runs."""
        starts = (dig(s, "state", "running", "startedAt") for s in self._statuses(self.trainers))
        return _time(max(filter(None, starts), default=None))

    @property
    def runs_a_container(self) -> bool:
        """Whether any container runs, sidecars aside."""
        return any(dig(s, "state", "running") for s in self._statuses(self.spec["containers"]))

    def _exited_for_good(self, containers: list[Manifest]) -> bool:
        again = self.spec.get("restartPolicy") == "Always"
        return bool(containers) and not again and all(map(_exited_well, self._statuses(containers)))

    @property
    def trained(self) -> bool:
        """Whether the trainer has exited well, whatever the pod's other containers do."""
        return self._exited_for_good(self.trainers)

    @property
    def succeeded(self) -> bool:
        """Whether every container is done. The pod's phase follows once the sidecar exits."""
        done = self._exited_for_good(self.spec["containers"]) or self.phase == "Succeeded"
        return done and not self.deleting

    @property
    def crash(self) -> Crash | None:
        """The trainer's last failed exit. Once it is done, any container's keeps the pod from
        succeeding."""
        watched = self.spec["containers"] if self.trained else self.trainers
        return _last_crash(self._statuses(watched))

    @property
    def crash_id(self) -> str:
        return crash.id if (crash := self.crash) else ""

    @property
    def stop_report(self) -> StopReport | None:
        """What the sidecar wrote as it exited for good. An older or killed one writes nothing."""
        status = named(dig(self.body, "status", "initContainerStatuses"), names.SIDECAR)
        message = dig(status, "state", "terminated", "message")
        try:
            return msgspec.json.decode(message or "", type=StopReport) if not self.live else None
        except msgspec.DecodeError:
            return None

    def url(self, container: Manifest, path: str) -> str | None:
        """Where one of the pod's containers answers, on the port and scheme of its first port."""
        address, port = dig(self.body, "status", "podIP"), (container.get("ports") or [{}])[0]
        if not (self.live and address and port):
            return None
        scheme = "https" if port.get("name") == "https" else "http"
        host = f"[{address}]" if ":" in address else address
        return f"{scheme}://{host}:{port['containerPort']}{path}"
