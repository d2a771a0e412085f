"""kopf's handlers. They keep no state on objects and add no finalizers, so nothing waits on us."""

import asyncio
import secrets
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, cast

import kopf
from pydantic import ValidationError

from deltadeck.errors import ConfigError
from deltadeck_operator.admission.admit import admit_job, admit_pod
from deltadeck_operator.api import names
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.controller.metrics import ADMISSIONS
from deltadeck_operator.controller.supervisor import Supervisor

PODS = ("", "v1", "pods")
JOBS = ("batch", "v1", "jobs")
DEPLOYMENTS = ("apps", "v1", "deployments")


def _supervisor(memo: kopf.Memo) -> Supervisor:
    return cast(Supervisor, memo.supervisor)


@kopf.on.login()
def login(**arguments: Any) -> kopf.ConnectionInfo | None:
    return kopf.login_with_service_account(**arguments)


@kopf.on.event(names.GROUP, names.VERSION, names.PLURAL)
async def resource_changed(event: kopf.RawEvent, memo: kopf.Memo, **_: Any) -> None:
    body = cast(Manifest, event["object"])
    key = body["metadata"]["namespace"], body["metadata"]["name"]
    if event["type"] == "DELETED":
        await _supervisor(memo).resource_deleted(key)
    else:
        _supervisor(memo).resource_changed(key, body)


@kopf.on.event(*PODS, labels={names.CHECKPOINT: kopf.PRESENT}, param=names.CHECKPOINT)
@kopf.on.event(*JOBS, labels={names.MERGE: kopf.PRESENT}, param=names.MERGE)
@kopf.on.event(*DEPLOYMENTS, labels={names.SERVING: kopf.PRESENT}, param=names.SERVING)
async def dependent_changed(
    event: kopf.RawEvent, memo: kopf.Memo, param: Any = None, **_: Any
) -> None:
    body = cast(Manifest, event["object"])
    key = body["metadata"]["namespace"], body["metadata"]["labels"][param]
    _supervisor(memo).notify(key, body, event["type"] == "DELETED" and param == names.CHECKPOINT)


def _replace(patch: kopf.Patch, wanted: Manifest) -> None:
    """kopf answers with the difference between the object and what `patch.fns` make of it."""
    patch.fns.append(lambda body: cast(Manifest, body).update(wanted))


# A webhook's id is its URL path in the chart. With another path, kopf admits objects untouched.
@kopf.on.mutate(*PODS, id="pods", operations=["CREATE"])
async def pod_created(body: kopf.Body, patch: kopf.Patch, memo: kopf.Memo, **_: Any) -> None:
    pod, supervisor = Pod(dict(body)), _supervisor(memo)
    name, api = pod.labels[names.CHECKPOINT], supervisor.api(body["metadata"]["namespace"])
    if not name:
        message = f"the label {names.CHECKPOINT} is empty; give it a DeltaCheckpoint's name"
        raise kopf.AdmissionError(message, HTTPStatus.FORBIDDEN)
    with ADMISSIONS.time():
        # Pods come from the API server's cache: a list from etcd reads the whole namespace.
        found, others = await asyncio.gather(
            api.read("deltacheckpoints", name),
            api.pods(names.CHECKPOINT, name, resourceVersion="0"),
        )
        try:
            resource = Resource.parse(found) if found else None
            image, token = supervisor.config.image, secrets.token_hex(8)
            _replace(patch, admit_pod(pod, resource, others, image, token, datetime.now(UTC)))
        except (ConfigError, ValidationError) as error:
            raise kopf.AdmissionError(str(error), HTTPStatus.FORBIDDEN) from error


@kopf.on.mutate(*JOBS, id="jobs", operations=["CREATE"])
async def job_created(body: kopf.Body, patch: kopf.Patch, **_: Any) -> None:
    _replace(patch, admit_job(dict(body)))
