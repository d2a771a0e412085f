"""kopf's handlers. They keep no state on objects and add no finalizers, so nothing waits on us."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, cast

import kopf
from pydantic import ValidationError

from deltadeck.errors import ConfigError
from deltadeck_operator.admission.admit import admit_job, admit_pod, admit_reader, missing_resource
from deltadeck_operator.admission.inject import Admitted
from deltadeck_operator.api import names
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.controller.client import Api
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


def _answer(admitted: Admitted, patch: kopf.Patch, warnings: list[str]) -> None:
    """kopf answers with the difference between the object and what `patch.fns` make of it."""
    patch.fns.append(lambda body: cast(Manifest, body).update(admitted.body))
    warnings += admitted.warnings


@contextmanager
def _refusing() -> Iterator[None]:
    with ADMISSIONS.time():
        try:
            yield
        except (ConfigError, ValidationError) as error:
            raise kopf.AdmissionError(str(error), HTTPStatus.FORBIDDEN) from error


async def _resource(api: Api, pod: Pod, label: str) -> Resource:
    name = pod.labels[label]
    found = await api.read("deltacheckpoints", name) if name else None
    if found is None:
        raise missing_resource(label, name)
    return Resource.parse(found)


# A webhook's id is its URL path in the chart. With another path, kopf admits objects untouched.
@kopf.on.mutate(*PODS, id="pods", operations=["CREATE"])
async def pod_created(
    body: kopf.Body, patch: kopf.Patch, warnings: list[str], memo: kopf.Memo, **_: Any
) -> None:
    pod, supervisor = Pod(dict(body)), _supervisor(memo)
    api = supervisor.api(body["metadata"]["namespace"])
    with _refusing():
        # Pods come from the API server's cache: a list from etcd reads the whole namespace.
        resource, others, policies = await asyncio.gather(
            _resource(api, pod, names.CHECKPOINT),
            api.pods(names.CHECKPOINT, pod.labels[names.CHECKPOINT], resourceVersion="0"),
            api.policies(),
        )
        observed = Observed(resource, datetime.now(UTC), others, policies=policies)
        admitted = admit_pod(pod, observed, supervisor.config.image, secrets.token_hex(8))
    _answer(admitted, patch, warnings)


@kopf.on.mutate(*PODS, id="readers", operations=["CREATE"])
async def reader_created(
    body: kopf.Body, patch: kopf.Patch, warnings: list[str], memo: kopf.Memo, **_: Any
) -> None:
    pod, api = Pod(dict(body)), _supervisor(memo).api(body["metadata"]["namespace"])
    with _refusing():
        admitted = admit_reader(pod, await _resource(api, pod, names.READ))
    _answer(admitted, patch, warnings)


@kopf.on.mutate(*JOBS, id="jobs", operations=["CREATE", "UPDATE"])
async def job_written(
    body: kopf.Body, patch: kopf.Patch, warnings: list[str], old: Any = None, **_: Any
) -> None:
    _answer(admit_job(dict(body), created=old is None), patch, warnings)
