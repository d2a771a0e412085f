"""Looks after one resource: observes, plans and acts, over and over.

Watch events only say that something has changed. What we act on is read afresh, so there is no
cache to go stale, and no deletion that a broken watch can hide.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from pydantic import ValidationError

from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Announce, Create, Kind, Patch
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.observed import Observed
from deltadeck_operator.api.pods import Pod, dig, named
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.status import Status
from deltadeck_operator.controller.client import FAILURES, Api, ApiError
from deltadeck_operator.controller.config import Config
from deltadeck_operator.controller.merges import just_ended, reports_of
from deltadeck_operator.controller.metrics import ERRORS
from deltadeck_operator.controller.plan import plan, refusal
from deltadeck_operator.controller.sidecars import Sidecars
from deltadeck_operator.recovery.healing import release

log = logging.getLogger(__name__)

_REREAD_SECONDS = 60
_DEPARTED_SECONDS = 120
_SERVING_KINDS: tuple[Kind, ...] = ("deployments", "services")


@dataclass
class _Snapshot:
    body: Manifest | None = None
    pods: list[Pod] = field(default_factory=list)
    templates: list[Manifest] = field(default_factory=list)
    jobs: list[Manifest] = field(default_factory=list)
    serving: dict[Kind, list[Manifest]] = field(default_factory=dict)
    expires: float = 0


class Worker:
    def __init__(self, name: str, api: Api, sidecars: Sidecars, config: Config) -> None:
        self._name, self._api, self._sidecars, self._config = name, api, sidecars, config
        self._seen = _Snapshot()
        self._changed = True
        self._wake = asyncio.Event()
        self._departed: dict[str, tuple[float, Pod]] = {}
        self._complaint = ""
        self.status: Status | None = None

    def notify(self, body: Manifest, departed_pod: bool = False) -> None:
        """Tells of a change to the resource, or to one of its pods or Jobs."""
        if departed_pod:
            # Only its last state says whether a bare pod was evicted or deleted by its user.
            now = time.monotonic()
            self._departed = {u: kept for u, kept in self._departed.items() if kept[0] > now}
            self._departed[body["metadata"]["uid"]] = now + _DEPARTED_SECONDS, Pod(body, gone=True)
        if self._seen.body is None or body["metadata"] != self._seen.body["metadata"]:
            self._changed = True
            self._wake.set()

    async def run(self) -> None:
        polling = asyncio.create_task(self._poll())
        try:
            while True:
                self._wake.clear()
                await self._attempt()
                await self._wake.wait()
        finally:
            polling.cancel()

    async def release(self) -> None:
        """Lets go of the pods of a resource that has been deleted."""
        await self._perform(release(await self._api.pods(names.CHECKPOINT, self._name)), None)

    async def _poll(self) -> None:
        # Apart from the passes, which must not wait for a dying sidecar to time out.
        while True:
            await self._sidecars.poll(self._seen.pods)
            self._wake.set()
            await asyncio.sleep(self._config.poll_seconds)

    async def _attempt(self) -> None:
        """One pass. If it fails, the next poll brings another."""
        try:
            await self._reconcile()
        except FAILURES as error:
            self._changed = True
            if not (isinstance(error, ApiError) and error.overtaken):
                ERRORS.inc()
                log.warning("%s: %r", self._name, error)
        except Exception:
            ERRORS.inc()
            log.exception("%s: the pass failed", self._name)

    async def _read(self) -> None:
        self._changed = False
        body, pods, templates, jobs = await asyncio.gather(
            self._api.read("deltacheckpoints", self._name),
            self._api.pods(names.CHECKPOINT, self._name),
            self._api.labelled("podtemplates", names.CHECKPOINT, self._name),
            self._api.labelled("jobs", names.MERGE, self._name),
        )
        serving: dict[Kind, list[Manifest]] = {}
        # The condition stays until what was made for `spec.serving` has gone.
        if dig(body, "spec", "serving") or named(
            dig(body, "status", "conditions"), "Serving", "type"
        ):
            for kind in _SERVING_KINDS:
                serving[kind] = await self._api.labelled(kind, names.SERVING, self._name)
        expires = time.monotonic() + _REREAD_SECONDS
        self._seen = _Snapshot(body, pods, templates, jobs, serving, expires)

    async def _observe(self, resource: Resource) -> Observed:
        def ours(children: list[Manifest]) -> list[Manifest]:
            return [c for c in children if Pod(c).owner.get("uid") == resource.metadata["uid"]]

        seen, reports = self._seen, []
        if job := just_ended(ours(seen.jobs), resource.status):
            owned = "batch.kubernetes.io/controller-uid", job["metadata"]["uid"]
            reports = reports_of(await self._api.pods(*owned))
        present = {pod.uid for pod in seen.pods}
        departed = [pod for uid, (_, pod) in self._departed.items() if uid not in present]
        pods = seen.pods + [pod for pod in departed if pod.uid in resource.status.recovery.members]
        return Observed(
            resource,
            datetime.now(UTC),
            pods,
            self._sidecars.replies,
            ours(seen.templates),
            ours(seen.jobs),
            reports,
            {kind: child for kind, found in seen.serving.items() for child in ours(found)},
        )

    async def _reconcile(self) -> None:
        if self._changed or time.monotonic() > self._seen.expires:
            await self._read()
        body = self._seen.body
        if body is None or "deletionTimestamp" in body["metadata"]:
            self.status = None
            return
        try:
            resource = Resource.parse(body)
        except ValidationError as error:
            await self._write(body, refusal(body, str(error), datetime.now(UTC)))
            return
        wanted = plan(await self._observe(resource), self._config.image)
        await self._perform(wanted.first, resource)
        await self._write(body, wanted.status)
        # A refused action is tried again at the next poll, since the status calls for it still.
        with suppress(ApiError):
            await self._perform(wanted.then, resource)

    async def _write(self, body: Manifest, status: Status) -> None:
        if status != Status.model_validate(body.get("status", {})):
            self._seen.body = await self._api.write_status(body, status)
        self.status = status

    async def _perform(self, actions: list[Action], resource: Resource | None) -> None:
        """Does all that can be done, then raises the first refusal."""
        refusals = []
        # Patches go first: a Job must have let go of a pod before we delete it.
        patches = [action for action in actions if isinstance(action, Patch)]
        for batch in (patches, [action for action in actions if not isinstance(action, Patch)]):
            attempts = (self._try(action, resource) for action in batch)
            refusals += list(filter(None, await asyncio.gather(*attempts)))
        if refusals:
            ERRORS.inc()
            if str(refusals[0]) != self._complaint:
                self._complaint = str(refusals[0])
                await self._try(Announce("ActionRefused", self._complaint, warning=True), resource)
            raise refusals[0]

    async def _try(self, action: Action, resource: Resource | None) -> ApiError | None:
        if isinstance(action, Announce):
            log.info("%s: %s: %s", self._name, action.reason, action.message)
        else:
            self._changed = True
        try:
            await self._api.perform(action, resource)
        except ApiError as error:
            return None if error.overtaken else error
        if isinstance(action, Create):
            self._wake.set()  # No watch tells of a new PodTemplate.
        return None
