"""Builds the Job that runs `deltadeck merge`."""

from enum import StrEnum

from deltadeck_operator.api import names
from deltadeck_operator.api.fields import seconds, size
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import dig
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.status import Status, stalled
from deltadeck_operator.specs.access import literal
from deltadeck_operator.specs.containers import Image, digest_of, marked, store_pod
from deltadeck_operator.specs.sizing import MIB, Wanted, memory_share, sized

_PROGRAM_BYTES = 512 * MIB
_KEPT_SECONDS = 24 * 3600


class Reason(StrEnum):
    DUE = "due"
    FINAL = "final"
    COLLECT = "collect"


def number_of(job: Manifest) -> int:
    return int(dig(job, "metadata", "annotations", names.MERGE_NUMBER) or 0)


def settings_digest(observed: Observed) -> str:
    """Changes with whatever a user can change to let a waiting merge start."""
    policies = [*observed.policies.limit_ranges, *observed.policies.quotas]
    return digest_of([observed.resource.spec.merge.model_dump(), *(p["spec"] for p in policies)])


def _command(resource: Resource, status: Status, workers: int, memory: int) -> list[str]:
    merge, retention = resource.spec.merge, resource.spec.retention
    options = {
        "--workers": workers if workers > 1 else None,
        "--memory": f"{memory // MIB}Mi",
        "--bound": merge.bound,
        "--grace": merge.grace_period,
        "--keep-last": retention.keep_last,
        "--keep-every": retention.keep_every,
        "--keep-for": retention.keep_for,
        "--keep-best": retention.keep_best,
        "--by": retention.by and literal(retention.by),
        "--mode": retention.mode,
        "--report": "/dev/termination-log",
    }
    command = ["deltadeck", "merge"]
    command += [f"{name}={value}" for name, value in options.items() if value is not None]
    # While restores keep failing, an older checkpoint may be the way out.
    return [*command, "--no-collect"] if stalled(status) else command


def merge_job(observed: Observed, status: Status, image: Image, reason: Reason) -> Manifest:
    """The next merge. Its name follows from the status, so it cannot be started twice."""
    resource = observed.resource
    merge, number = resource.spec.merge, status.merge.finished + 1
    workers = min(
        max(-(-status.merge.pending_bytes // size(merge.bytes_per_pod)), 1), merge.max_pods
    )
    prefix = resource.name[:36].replace(".", "-")
    name = f"{prefix}-merge-{resource.metadata['uid'][:5]}-{number}"
    marks = {names.MERGE_NUMBER: str(number), names.MERGE_REASON: reason.value}
    marks[names.SPEC_DIGEST] = settings_digest(observed)
    total = size(merge.memory) + _PROGRAM_BYTES
    limits: Wanted = {"memory": total}
    resources = sized({"cpu": merge.cpu, **limits}, limits, merge.resources, observed.policies)
    memory = int(size(merge.memory) * memory_share(resources, total))
    command = _command(resource, status, workers, memory)
    container = {"name": "merge", "command": command, "resources": resources}
    image = image.pinned(status.recovery.image)
    template = store_pod(resource, status.merge, merge, image, names.MERGE, container)
    template["spec"]["restartPolicy"] = "Never"
    return {
        "metadata": marked(resource.child(name, names.MERGE, marks), merge),
        "spec": {
            "completionMode": "Indexed",
            "completions": workers,
            "parallelism": workers,
            "backoffLimit": workers,
            "activeDeadlineSeconds": max(round(seconds(merge.timeout)), 1),
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": template,
        },
    }
