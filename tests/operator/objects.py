"""Resources and pods as the API server would give them, for the operator's pure functions."""

from copy import deepcopy
from datetime import UTC, datetime, timedelta
from itertools import count

import msgspec

from deltadeck.reports import LaneStatus, SidecarStatus, StopReport
from deltadeck_operator.admission.admit import admit_job, admit_pod
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Announce, Delete, Patch
from deltadeck_operator.api.observed import Observed, Policies
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.controller.plan import plan
from deltadeck_operator.specs.containers import Image

IMAGE = Image("deltadeck:test")
START = datetime(2027, 1, 1, tzinfo=UTC)
JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
_serial = count()


def resource(**spec):
    metadata = {"name": "run", "namespace": "team", "uid": "0a1b2c3d", "generation": 1}
    return Resource.parse({"metadata": metadata, "spec": {"storage": {"uri": "s3://b/r"}} | spec})


def owner(kind="Job", api="batch/v1", name="train"):
    return {"apiVersion": api, "kind": kind, "name": name, "uid": f"uid-{name}", "controller": True}


def new_pod(name="pod", owner=None, labels=None, **spec):
    metadata = {"name": name, "labels": {names.CHECKPOINT: "run", **(labels or {})}}
    if owner:
        metadata["ownerReferences"] = [owner]
    spec = {"restartPolicy": "Never", "containers": [{"name": "trainer"}]} | spec
    return {"metadata": metadata, "spec": spec}


def job_pod(name, backoff_limit=6, **spec):
    job = admit_job({"spec": {"backoffLimit": backoff_limit, "template": new_pod(name, **spec)}})
    pod = job.body["spec"]["template"]
    pod["job"] = {"metadata": owner(), "spec": {"backoffLimit": job.body["spec"]["backoffLimit"]}}
    pod["metadata"] |= {"ownerReferences": [owner()], "finalizers": [JOB_FINALIZER]}
    return pod


def admit(pod, target=None, others=(), image=IMAGE, now=START, policies=None):
    observed = Observed(target or resource(), now, list(others), policies=policies or Policies())
    return admit_pod(Pod(pod), observed, image, f"t{next(_serial)}").body


def env(container):
    return {item["name"]: item.get("value", item.get("valueFrom")) for item in container["env"]}


def started(*pods, **spec):
    """A story whose pods run and have made a checkpoint, and those pods."""
    story = Story(**spec)
    running = [story.start(pod) for pod in pods]
    story.hear(running[0], step=10)
    story.act()
    return story, *running


def patched(actions, word):
    return {a.name for a in actions if isinstance(a, Patch) and word in str(a.changes)}


def deleted(actions):
    return {a.name: a.grace_seconds for a in actions if isinstance(a, Delete) and a.kind == "pods"}


def told(actions):
    return {a.reason: a.message for a in actions if isinstance(a, Announce)}


class Story:
    """One resource over time. A test changes the pods, and asks what the operator would do."""

    def __init__(self, **spec):
        self.resource, self.now, self.image = resource(**spec), START, IMAGE
        self.pods, self.departed, self.replies, self.heard = [], [], {}, {}
        self.templates, self.jobs, self.reports = [], [], []
        self.serving, self.servers, self.owners = {}, [], {}
        self.policies = Policies()

    @property
    def status(self):
        return self.resource.status

    @property
    def job(self):
        """The Job that trains."""
        return self.owners["uid-train"]

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def change(self, **spec):
        self.resource = Resource(self.resource.metadata, resource(**spec).spec, self.status)

    def start(self, pod):
        self.wait(1)
        if job := pod.get("job"):
            self.owners.setdefault(job["metadata"]["uid"], job)
        others = map(Pod, self.pods)
        pod = admit(pod, self.resource, others, self.image, self.now, self.policies)
        stamp = self.now.isoformat()
        pod["metadata"] |= {"uid": f"uid-{next(_serial)}", "creationTimestamp": stamp}
        if not Pod(pod).gated:
            pod["spec"].setdefault("nodeName", "node")
            statuses = [
                {"name": container["name"], "state": {"running": {"startedAt": stamp}}}
                for container in pod["spec"]["containers"]
            ]
            pod["status"] = {"phase": "Running", "containerStatuses": statuses}
        self.pods.append(pod)
        return pod

    def exit(self, pod, code, reason="Error", ended=False, container=0, **report):
        """A container exits. With `ended`, the sidecar has too, and with `report` it left one."""
        status = pod["status"]["containerStatuses"][container]
        ending = {"exitCode": code, "reason": reason, "containerID": f"id-{next(_serial)}"}
        ending |= status["state"].get("running", {}) | {"finishedAt": self.now.isoformat()}
        status["state"] = {"terminated": ending}
        if ended or report:
            pod["status"]["phase"] = "Failed" if code else "Succeeded"
            self.replies.pop(Pod(pod).uid, None)
        if report:
            message = msgspec.json.encode(StopReport(**report)).decode()
            sidecar = {"name": names.SIDECAR, "state": {"terminated": {"message": message}}}
            pod["status"]["initContainerStatuses"] = [sidecar]

    def rerun(self, *pods):
        """The kubelet starts the trainer's container again."""
        for pod in pods:
            status = pod["status"]["containerStatuses"][0]
            status["lastState"] = status["state"]
            status["state"] = {"running": {"startedAt": self.now.isoformat()}}

    def delete(self, pod, disruption=None):
        pod["metadata"]["deletionTimestamp"] = (self.now + timedelta(seconds=120)).isoformat()
        if disruption:
            target = {"type": "DisruptionTarget", "status": "True", "reason": disruption}
            pod["status"].setdefault("conditions", []).append(target)

    def remove(self, *pods):
        for pod in pods:
            self.pods.remove(pod)
            self.replies.pop(Pod(pod).uid, None)

    def hear(self, pod, step=None, store=None, **lane):
        """The pod's sidecar answers, with a checkpoint taken just now if `step` is given."""
        usual = {"rank": 0, "attached": True, "interval_seconds": 10, "generation": 1}
        lanes = [LaneStatus(lane=0, device="cpu", **usual | lane)]
        time = None if step is None else self.now.timestamp()
        self.replies[Pod(pod).uid] = SidecarStatus(lanes, step, time, **(store or {}))
        self.heard[Pod(pod).uid] = self.now

    def act(self, kind=object):
        """Plans a pass, keeps its status, and returns its actions of one kind."""
        pods = [Pod(deepcopy(p)) for p in self.pods] + [Pod(p, gone=True) for p in self.departed]
        seen = pods, self.replies, self.templates, self.jobs, self.reports, self.serving
        more = self.owners, self.heard, self.servers, self.policies
        planned = plan(Observed(self.resource, self.now, *seen, *more), self.image)
        stored = planned.status.model_dump(mode="json", exclude_none=True)
        status = type(planned.status).model_validate(stored)
        assert status == planned.status, "it would be written again at every pass"
        self.resource = Resource(self.resource.metadata, self.resource.spec, status)
        return [action for action in planned.first + planned.then if isinstance(action, kind)]

    def condition(self, kind):
        found = next(found for found in self.status.conditions if found.type == kind)
        return found.status, found.reason

    def message(self, kind):
        return next(found.message for found in self.status.conditions if found.type == kind)
