"""Reads all that a decision about one resource depends on.

Watch events only say that something has changed. What we act on is read afresh, so there is no
cache to go stale, and no deletion that a broken watch can hide.
"""

import asyncio
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp

from deltadeck.reports import SidecarStatus
from deltadeck_operator.api import names, workloads
from deltadeck_operator.api.actions import Kind
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed, Policies, ServerStatus
from deltadeck_operator.api.pods import Pod, dig, named
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.controller.client import Api
from deltadeck_operator.controller.merges import just_ended, reports_of
from deltadeck_operator.controller.polling import Poller

_REREAD_SECONDS = 60
_POLICIES_SECONDS = 20
_DEPARTED_SECONDS = 120
_SERVING_KINDS: tuple[Kind, ...] = ("deployments", "services")


@dataclass
class _Seen:
    pods: list[Pod] = field(default_factory=list)
    jobs: list[Manifest] = field(default_factory=list)
    templates: list[Manifest] = field(default_factory=list)
    merge_jobs: list[Manifest] = field(default_factory=list)
    serving: dict[Kind, list[Manifest]] = field(default_factory=dict)
    servers: list[Pod] = field(default_factory=list)
    expires: float = 0


class Observer:
    def __init__(self, name: str, api: Api, session: aiohttp.ClientSession) -> None:
        self._name, self._api = name, api
        self._sidecars = Poller(session, SidecarStatus)
        self._servers = Poller(session, ServerStatus)
        self._seen = _Seen()
        self._policies, self._policies_expire = Policies(), 0.0
        self._departed: dict[str, tuple[float, Pod]] = {}
        self.body: Manifest | None = None
        """The resource, as last read or written."""
        self.changed = True
        """Whether the next pass has to read again."""

    def note_departure(self, body: Manifest) -> None:
        """Only a deleted pod's last state has its sidecar's report, and says who deleted it."""
        now = time.monotonic()
        self._departed = {u: kept for u, kept in self._departed.items() if kept[0] > now}
        self._departed[body["metadata"]["uid"]] = now + _DEPARTED_SECONDS, Pod(body, gone=True)

    async def poll(self) -> None:
        seen = self._seen
        sidecars = {pod.uid: pod.url(pod.sidecar, "/status") for pod in seen.pods}
        servers = {
            pod.uid: pod.url(pod.spec["containers"][0], "/v2/health/status")
            for pod in seen.servers
            if not pod.deleting
        }
        await asyncio.gather(
            self._sidecars.poll({uid: url for uid, url in sidecars.items() if url}),
            self._servers.poll({uid: url for uid, url in servers.items() if url}),
        )

    async def refresh(self) -> None:
        if self.changed or time.monotonic() > self._seen.expires:
            first = not self._seen.expires
            await self._read()
            if first:  # A new leader must not take sidecars that it has not asked for silent.
                await self.poll()

    async def _read(self) -> None:
        self.changed = False
        api, name, seen = self._api, self._name, _Seen(expires=time.monotonic() + _REREAD_SECONDS)
        body, seen.pods, seen.templates, seen.merge_jobs = await asyncio.gather(
            api.read("deltacheckpoints", name),
            api.pods(names.CHECKPOINT, name),
            api.labelled("podtemplates", names.CHECKPOINT, name),
            api.labelled("jobs", names.MERGE, name),
        )
        # After the pods, so that a Job is seen suspended whenever its pods are seen stopping.
        owners = {pod.owner["name"] for pod in seen.pods if workloads.in_job(pod)}
        kind, *rest = (dig(body, "status", "recovery", "workload") or "").split("/")
        owners |= {rest[0]} if kind == "Job" else set()
        found = await asyncio.gather(*(api.read("jobs", owner) for owner in owners))
        seen.jobs = list(filter(None, found))
        # The condition stays until what was made for `spec.serving` has gone.
        condition = named(dig(body, "status", "conditions"), "Serving", "type")
        if dig(body, "spec", "serving") or condition:
            for serving_kind in _SERVING_KINDS:
                seen.serving[serving_kind] = await api.labelled(serving_kind, names.SERVING, name)
            seen.servers = await api.pods(names.SERVING, name)
        if time.monotonic() > self._policies_expire:
            self._policies = await api.policies()
            self._policies_expire = time.monotonic() + _POLICIES_SECONDS
        self.body, self._seen = body, seen

    async def observe(self, resource: Resource) -> Observed:
        def ours(children: list[Manifest]) -> list[Manifest]:
            return [c for c in children if Pod(c).owner.get("uid") == resource.metadata["uid"]]

        seen, record, reports = self._seen, resource.status.recovery, []
        if job := just_ended(ours(seen.merge_jobs), resource.status):
            owned = "batch.kubernetes.io/controller-uid", job["metadata"]["uid"]
            reports = reports_of(await self._api.pods(*owned))
        missing = {*record.members, *(record.stop.waiting if record.stop else [])}
        missing -= {pod.uid for pod in seen.pods}
        if missing - self._departed.keys():
            await asyncio.sleep(0.5)  # The watch that brings a last state may lag behind our read.
        return Observed(
            resource,
            datetime.now(UTC),
            seen.pods + [pod for uid, (_, pod) in self._departed.items() if uid in missing],
            dict(self._sidecars.replies),
            ours(seen.templates),
            ours(seen.merge_jobs),
            reports,
            {kind: child for kind, found in seen.serving.items() for child in ours(found)},
            {job["metadata"]["uid"]: job for job in seen.jobs},
            dict(self._sidecars.heard),
            list(self._servers.replies.values()),
            self._policies,
        )
