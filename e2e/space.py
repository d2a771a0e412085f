"""A namespace at the restricted Pod Security level, and what a user does in it with kubectl."""

import json
import re
from contextlib import suppress

from e2e import manifests
from e2e.cluster.base import Cluster
from e2e.cluster.commands import CommandError, Word, wait_for
from e2e.manifests import NAME, Manifest, manifest


def name_of(item: Manifest) -> str:
    return item["metadata"]["name"]


def uid_of(item: Manifest) -> str:
    return item["metadata"]["uid"]


def container_status(pod: Manifest, name: str = "trainer") -> Manifest:
    lists = (pod["status"].get(key, []) for key in ("containerStatuses", "initContainerStatuses"))
    return next((status for found in lists for status in found if status["name"] == name), {})


def runs(pod: Manifest) -> bool:
    return pod["status"]["phase"] == "Running"


def _trains(pod: Manifest) -> bool:
    running = "running" in container_status(pod).get("state", {})
    return running and "deletionTimestamp" not in pod["metadata"]


class Space:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name = cluster, name

    def create(self) -> "Space":
        level = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = manifest("v1", "Namespace", self.name)
        namespace["metadata"]["labels"] = level
        self.apply(
            namespace, manifest("v1", "ServiceAccount", "default"), manifests.trainer_source()
        )
        return self

    def delete(self) -> None:
        """Frees the cores at once. The namespace itself goes in the background."""
        self.kubectl(
            "delete", "deltacheckpoints,jobs,statefulsets,deployments", "--all", "--wait=false"
        )
        self.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
        self.kubectl("delete", "namespace", self.name, "--wait=false")

    def kubectl(self, *arguments: Word, stdin: str = "") -> str:
        return self.cluster.kubectl(f"--namespace={self.name}", *arguments, stdin=stdin)

    def apply(self, *objects: Manifest, dry_run: bool = False) -> Manifest:
        """Returns the last object, as the API server has it."""
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        options = [
            "--server-side",
            "--force-conflicts",
            f"--dry-run={'server' if dry_run else 'none'}",
        ]
        reply = json.loads(self.kubectl("apply", *options, "-o=json", "-f=-", stdin=listing))
        return reply.get("items", [reply])[-1]

    def get(self, *arguments: Word) -> Manifest:
        return json.loads(self.kubectl("get", *arguments, "-o=json"))

    def change(self, **spec: object) -> None:
        self.kubectl(
            "patch", "deltacheckpoint", NAME, "--type=merge", "-p", json.dumps({"spec": spec})
        )

    def status(self, name: str = NAME) -> Manifest:
        return self.get("deltacheckpoint", name).get("status", {})

    def wait_condition(
        self, kind: str, reason: str, name: str = NAME, seconds: float = 120
    ) -> Manifest:
        def found() -> Manifest | None:
            conditions = self.status(name).get("conditions", [])
            return next((c for c in conditions if (c["type"], c["reason"]) == (kind, reason)), None)

        return wait_for(f"{kind} to have the reason {reason}", found, seconds)

    def wait_checkpoint(self, after: int = 0, name: str = NAME) -> int:
        """The step of a checkpoint later than `after`, as `kubectl get` prints it."""

        def shown() -> int | None:
            header, row = self.kubectl("get", "deltacheckpoints", name).splitlines()
            cell = row[header.index("STEP") : header.index("CHECKPOINT")].strip()
            return int(cell) if cell and int(cell) > after else None

        return wait_for(f"a checkpoint after step {after}", shown, 180)

    def events(self, reason: str) -> list[Manifest]:
        wanted = f"--field-selector=involvedObject.kind=DeltaCheckpoint,reason={reason}"
        return self.get("events", wanted)["items"]

    def wait_event(self, reason: str, text: str = "") -> Manifest:
        def found() -> Manifest | None:
            return next((event for event in self.events(reason) if text in event["message"]), None)

        return wait_for(f"an event {reason} that says {text!r}", found)

    def pods(self) -> list[Manifest]:
        return sorted(self.get("pods", "-l=deltadeck.io/checkpoint")["items"], key=name_of)

    def merge_jobs(self) -> list[Manifest]:
        return self.get("jobs", "-l=deltadeck.io/merge")["items"]

    def wait_trainers(self, count: int = 1, after: list[Manifest] | None = None) -> list[Manifest]:
        """The pods whose trainers run, once there are that many and none is one of `after`."""
        old = {container_status(pod).get("containerID") for pod in after or []}

        def running() -> list[Manifest] | None:
            pods = [
                p
                for p in self.pods()
                if _trains(p) and container_status(p)["containerID"] not in old
            ]
            return pods if len(pods) == count else None

        return wait_for(f"{count} new trainers", running, 180)

    def suspend(self, suspended: bool) -> None:
        change = json.dumps({"spec": {"suspend": suspended}})
        self.kubectl("patch", "job", NAME, "--type=merge", "-p", change)

    def lift_pod_security(self) -> None:
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce-")

    def log(self, pod: Manifest) -> str:
        return self.kubectl("logs", name_of(pod), "--container=trainer")

    def wait_log(self, pod: Manifest, pattern: str, seconds: float = 180) -> re.Match[str]:
        what = f"{pattern!r} in the log of {name_of(pod)}"
        return wait_for(what, lambda: re.search(pattern, self.log(pod)), seconds)

    def wait_job(self, name: str = NAME, condition: str = "Complete") -> None:
        self.kubectl("wait", f"job/{name}", f"--for=condition={condition}", "--timeout=240s")

    def execute(self, pod: Manifest, *command: Word, stdin: str = "") -> str:
        target = [name_of(pod), "--container=trainer", "--stdin"]
        return self.kubectl("exec", *target, "--", *command, stdin=stdin)

    def signal(self, pod: Manifest, signal: str, container: str = "trainer") -> None:
        """From the node: inside its container, a first process is immune to SIGKILL."""
        task = container_status(pod, container)["containerID"].removeprefix("containerd://")
        kill = ["ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal={signal}", task]
        self.cluster.on_node(pod["spec"]["nodeName"], *kill)

    def evict(self, pod: Manifest) -> None:
        path = f"/api/v1/namespaces/{self.name}/pods/{name_of(pod)}/eviction"
        eviction = json.dumps(manifest("policy/v1", "Eviction", name_of(pod)))
        self.kubectl("create", f"--raw={path}", "-f=-", stdin=eviction)

    def fetch(self, pod: Manifest, port: int, path: str) -> str:
        proxy = f"/api/v1/namespaces/{self.name}/pods/{name_of(pod)}:{port}/proxy"
        return self.kubectl("get", f"--raw={proxy}{path}")

    def provide_volume(self, claim: str) -> None:
        """An empty folder on node 1, kept for that claim."""
        node, folder = self.cluster.node_name(1), f"/var/lib/volumes/{self.name}-{claim}"
        self.cluster.on_node(node, "install", "--directory", "--mode=777", folder)
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"namespace": self.name, "name": claim},
            "hostPath": {"path": folder},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }
        self.apply(manifest("v1", "PersistentVolume", f"{self.name}-{claim}", spec=spec))

    def diagnose(self) -> str:
        """What someone would look at first."""
        parts = [self.kubectl("get", "pods,jobs", "-o=wide")]
        parts.append(self.kubectl("get", "events", "--sort-by=.metadata.creationTimestamp")[-8000:])
        parts += [
            json.dumps(item.get("status")) for item in self.get("deltacheckpoints")["items"][:3]
        ]
        for pod in self.get("pods")["items"][:8]:
            with suppress(CommandError):
                parts.append(
                    self.kubectl("logs", name_of(pod), "--all-containers", "--prefix", "--tail=25")
                )
        return "\n".join(parts)
