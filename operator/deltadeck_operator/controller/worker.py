"""Looks after one resource: observes, plans and acts, over and over."""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import ValidationError

from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Action, Announce, Create, Patch
from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.resource import Resource
from deltadeck_operator.api.status import Status
from deltadeck_operator.controller.client import FAILURES, Api, ApiError
from deltadeck_operator.controller.config import Config
from deltadeck_operator.controller.metrics import ERRORS
from deltadeck_operator.controller.observer import Observer
from deltadeck_operator.controller.plan import plan, refusal
from deltadeck_operator.recovery.healing import release

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, name: str, api: Api, observer: Observer, config: Config) -> None:
        self._name, self._api, self._observer, self._config = name, api, observer, config
        self._wake = asyncio.Event()
        self._complaint = ""
        self.status: Status | None = None

    def notify(self, body: Manifest, departed_pod: bool = False) -> None:
        """Tells of a change to the resource, or to one of its pods or Jobs."""
        observer = self._observer
        if departed_pod:
            observer.note_departure(body)
        if observer.body is None or body["metadata"] != observer.body["metadata"]:
            observer.changed = True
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
            await self._observer.poll()
            self._wake.set()
            await asyncio.sleep(self._config.poll_seconds)

    async def _attempt(self) -> None:
        """One pass. If it fails, the next poll brings another."""
        try:
            await self._reconcile()
        except FAILURES as error:
            self._observer.changed = True
            if not (isinstance(error, ApiError) and error.overtaken):
                ERRORS.inc()
                log.warning("%s: %r", self._name, error)
        except Exception:
            ERRORS.inc()
            log.exception("%s: the pass failed", self._name)

    async def _reconcile(self) -> None:
        await self._observer.refresh()
        body = self._observer.body
        if body is None or "deletionTimestamp" in body["metadata"]:
            self.status = None
            return
        try:
            resource = Resource.parse(body)
        except ValidationError as error:
            await self._write(body, refusal(body, str(error), datetime.now(UTC)))
            return
        wanted = plan(await self._observer.observe(resource), self._config.image)
        await self._perform(wanted.first, resource)
        await self._write(body, wanted.status)
        # A refused action is tried again at the next poll, since the status calls for it still.
        with suppress(ApiError):
            await self._perform(wanted.then, resource)

    async def _write(self, body: Manifest, status: Status) -> None:
        if status != Status.model_validate(body.get("status", {})):
            self._observer.body = await self._api.write_status(body, status)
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
            self._observer.changed = True
        try:
            await self._api.perform(action, resource)
        except ApiError as error:
            return None if error.overtaken else error
        if isinstance(action, Create):
            self._wake.set()  # No watch tells of a new PodTemplate.
        return None
