"""The API server of one namespace, in plain JSON."""

import asyncio
import json
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiClient

from deltadeck.errors import DeltaDeckError
from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Announce, Create, Delete, Kind, Patch, Replace
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Policies
from deltadeck_operator.api.pods import Pod
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.status import Status

_ROOTS = {
    "jobs": "/apis/batch/v1",
    "deployments": "/apis/apps/v1",
    "mutatingwebhookconfigurations": "/apis/admissionregistration.k8s.io/v1",
    "leases": "/apis/coordination.k8s.io/v1",
    names.PLURAL: f"/apis/{names.GROUP}/{names.VERSION}",
}
_TIMEOUT_SECONDS = 10


class ApiError(DeltaDeckError):
    """The API server refused a request."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def overtaken(self) -> bool:
        """Whether the object has come, changed or gone since we looked."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


FAILURES = (ApiError, aiohttp.ClientError, TimeoutError)
"""What any call may raise."""


class Api:
    def __init__(self, client: ApiClient, namespace: str) -> None:
        """An empty `namespace` is for objects of the whole cluster."""
        self._client, self._namespace = client, namespace

    async def call(
        self,
        method: str,
        kind: Kind,
        name: str = "",
        body: Any = None,
        content: str = "application/json",
        **query: str,
    ) -> Manifest:
        scope = f"/namespaces/{self._namespace}" if self._namespace else ""
        path = f"{_ROOTS.get(kind, '/api/v1')}{scope}/{kind}/{name}"
        request = await self._client.param_serialize(
            method,
            path.rstrip("/"),
            query_params=list(query.items()),
            header_params={"Content-Type": content, "Accept": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        reply = await response.read()
        if response.status >= HTTPStatus.BAD_REQUEST:
            explained = reply.startswith(b"{") and json.loads(reply).get("message")
            reason = explained or reply.decode(errors="replace")
            raise ApiError(response.status, f"{method} {kind} {name}: {reason}")
        return dict(json.loads(reply))

    async def read(self, kind: Kind, name: str) -> Manifest | None:
        try:
            return await self.call("GET", kind, name)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def labelled(self, kind: Kind, label: str, value: str, **query: str) -> list[Manifest]:
        return list(
            (await self.call("GET", kind, labelSelector=f"{label}={value}", **query))["items"]
        )

    async def pods(self, label: str, value: str, **query: str) -> list[Pod]:
        return list(map(Pod, await self.labelled("pods", label, value, **query)))

    async def policies(self) -> Policies:
        """Reads from the API server's cache."""
        ranges, quotas = await asyncio.gather(
            self.call("GET", "limitranges", resourceVersion="0"),
            self.call("GET", "resourcequotas", resourceVersion="0"),
        )
        return Policies(ranges["items"], quotas["items"])

    async def write_status(self, body: Manifest, status: Status) -> Manifest:
        """Fails if the resource has changed since `body` was read, so no decision is made twice."""
        changed = {**body, "status": status.model_dump(mode="json", exclude_none=True)}
        return await self.call(
            "PUT", "deltacheckpoints", f"{body['metadata']['name']}/status", changed
        )

    async def perform(self, action: Action, resource: Resource | None) -> None:
        match action:
            case Create(kind, body):
                await self.call("POST", kind, body=body)
            case Patch(kind, name, uid, changes):
                body = {**changes, "metadata": {**changes.get("metadata", {}), "uid": uid}}
                await self.call("PATCH", kind, name, body, "application/strategic-merge-patch+json")
            case Replace(kind, name, body):
                await self.call("PUT", kind, name, body)
            case Delete(kind, name, uid, grace_seconds):
                options: Manifest = {
                    "preconditions": {"uid": uid},
                    "propagationPolicy": "Background",
                }
                await self.call(
                    "DELETE", kind, name, options | {"gracePeriodSeconds": grace_seconds}
                )
            case Announce() if resource:
                await self.call("POST", "events", body=self._event(action, resource))

    def _event(self, news: Announce, resource: Resource) -> Manifest:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {
            "metadata": {"generateName": f"{resource.name}-"},
            "involvedObject": {**resource.reference, "namespace": self._namespace},
            "type": "Warning" if news.warning else "Normal",
            "reason": news.reason,
            "message": news.message[:1024],
            "source": {"component": "deltadeck-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
