"""Builds the Job that runs `deltadeck merge`, and reads how one ended."""

from enum import StrEnum

from deltadeck_operator.api import names
from deltadeck_operator.api.fields import seconds, size
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import Pod, dig
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.status import Status, stalled
from deltadeck_operator.specs.containers import Image, store_pod, user_of

_PROGRAM_BYTES = 512 * 2**20
_KEPT_SECONDS = 24 * 3600
# A Job gets the second of each pair only once its pods have gone, which a lost node delays.
_SUCCEEDED = ("SuccessCriteriaMet", "Complete")
_FAILED = ("FailureTarget", "Failed")


class Reason(StrEnum):
    DUE = "due"
    FINAL = "final"
    COLLECT = "collect"


def number_of(job: Manifest) -> int:
    return int(dig(job, "metadata", "annotations", names.MERGE_NUMBER) or 0)


def ending_of(job: Manifest) -> Manifest:
    """The condition that says how the Job ended. Empty while it runs."""
    conditions = dig(job, "status", "conditions") or []
    held = (c for c in conditions if c["status"] == "True" and c["type"] in _SUCCEEDED + _FAILED)
    return next(held, {})


def succeeded(job: Manifest) -> bool:
    return ending_of(job).get("type") in _SUCCEEDED


def identity_of(pod: Pod) -> Manifest:
    """What lets a merge pod reach the store as this trainer does, and run where it can."""
    shared = ("fsGroup", "fsGroupChangePolicy", "supplementalGroups", "seLinuxOptions")
    context = {k: v for k, v in pod.spec.get("securityContext", {}).items() if k in shared}
    return {
        "serviceAccountName": pod.spec.get("serviceAccountName", "default"),
        "securityContext": {**context, **user_of(pod.spec, pod.trainer)},
        "tolerations": pod.spec.get("tolerations", []),
    }


def _command(resource: Resource, status: Status, workers: int) -> list[str]:
    merge, retention = resource.spec.merge, resource.spec.retention
    options = {
        "--workers": workers if workers > 1 else None,
        "--memory": merge.memory,
        "--bound": merge.bound,
        "--grace": merge.grace_period,
        "--keep-last": retention.keep_last,
        "--keep-every": retention.keep_every,
        "--keep-for": retention.keep_for,
        "--report": "/dev/termination-log",
    }
    command = ["deltadeck", "merge"]
    command += [f"{name}={value}" for name, value in options.items() if value is not None]
    # While restores keep failing, an older checkpoint may be the way out.
    return [*command, "--no-collect"] if stalled(status) else command


def merge_job(resource: Resource, status: Status, image: Image, reason: Reason) -> Manifest:
    """The next merge. Its name follows from the status, so it cannot be started twice."""
    merge, number = resource.spec.merge, status.merge.finished + 1
    workers = min(
        max(-(-status.merge.pending_bytes // size(merge.bytes_per_pod)), 1), merge.max_pods
    )
    prefix = resource.name[:36].replace(".", "-")
    name = f"{prefix}-merge-{resource.metadata['uid'][:5]}-{number}"
    marks = {names.MERGE_NUMBER: str(number), names.MERGE_REASON: reason.value}
    command, memory = _command(resource, status, workers), size(merge.memory) + _PROGRAM_BYTES
    pod = store_pod("merge", resource, status.merge.pod, image, command, merge.cpu, memory)
    return {
        "metadata": resource.child(name, names.MERGE, marks),
        "spec": {
            "completionMode": "Indexed",
            "completions": workers,
            "parallelism": workers,
            "backoffLimit": workers,
            "activeDeadlineSeconds": max(round(seconds(merge.timeout)), 1),
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {
                "metadata": {"labels": {names.MERGE: resource.name}},
                "spec": pod | {"restartPolicy": "Never"},
            },
        },
    }
