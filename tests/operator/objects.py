"""Resources and pods as the API server would give them, for the operator's pure functions."""

from copy import deepcopy
from datetime import UTC, datetime, timedelta
from itertools import count

from deltadeck.reports import LaneStatus, SidecarStatus
from deltadeck_operator.admission.admit import admit_job, admit_pod
from deltadeck_operator.api import names
from deltadeck_operator.api.observed import Observed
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
    template = admit_job(
        {"spec": {"backoffLimit": backoff_limit, "template": new_pod(name, **spec)}}
    )
    pod = template["spec"]["template"]
    pod["metadata"] |= {"ownerReferences": [owner()], "finalizers": [JOB_FINALIZER]}
    return pod


def admit(pod, target=None, others=(), image=IMAGE, now=START):
    return admit_pod(Pod(pod), target or resource(), list(others), image, f"t{next(_serial)}", now)


class Story:
    """One resource over time. A test changes the pods, and asks what the operator would do."""

    def __init__(self, **spec):
        self.resource, self.now = resource(**spec), START
        self.pods, self.departed, self.replies = [], [], {}
        self.templates, self.jobs, self.reports = [], [], []
        self.serving = {}

    @property
    def status(self):
        return self.resource.status

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)

    def change(self, **spec):
        self.resource = Resource(self.resource.metadata, resource(**spec).spec, self.status)

    def start(self, pod):
        self.wait(1)
        pod = admit(pod, self.resource, map(Pod, self.pods), now=self.now)
        stamp = self.now.isoformat()
        pod["metadata"] |= {"uid": f"uid-{next(_serial)}", "creationTimestamp": stamp}
        if not Pod(pod).gated:
            pod["spec"].setdefault("nodeName", "node")
            trainer = {"name": "trainer", "state": {"running": {"startedAt": stamp}}}
            pod["status"] = {"phase": "Running", "containerStatuses": [trainer]}
        self.pods.append(pod)
        return pod

    def exit(self, pod, code, reason="Error", ended=False):
        """The trainer exits. With `ended`, its sidecar has too."""
        ending = {"exitCode": code, "reason": reason, "containerID": f"id-{next(_serial)}"}
        ending["finishedAt"] = self.now.isoformat()
        pod["status"]["containerStatuses"][0]["state"] = {"terminated": ending}
        if ended:
            pod["status"]["phase"] = "Failed" if code else "Succeeded"
            self.replies.pop(Pod(pod).uid, None)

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
        lanes = [LaneStatus(0, 0, "cpu", **{"attached": True, "interval_seconds": 10} | lane)]
        time = None if step is None else self.now.timestamp()
        self.replies[Pod(pod).uid] = SidecarStatus(lanes, step, time, **(store or {}))

    def act(self, kind=object):
        """Plans a pass, keeps its status, and returns its actions of one kind."""
        pods = [Pod(deepcopy(p)) for p in self.pods] + [Pod(p, gone=True) for p in self.departed]
        seen = pods, self.replies, self.templates, self.jobs, self.reports, self.serving
        planned = plan(Observed(self.resource, self.now, *seen), IMAGE)
        stored = planned.status.model_dump(mode="json", exclude_none=True)
        status = type(planned.status).model_validate(stored)
        assert status == planned.status, "it would be written again at every pass"
        self.resource = Resource(self.resource.metadata, self.resource.spec, status)
        return [action for action in planned.first + planned.then if isinstance(action, kind)]

    def condition(self, kind):
        found = next(found for found in self.status.conditions if found.type == kind)
        return found.status, found.reason
