"""Keeps a worker for each resource, and runs them while this replica holds the lease.

Every replica serves the webhooks and watches, so that one is ready when the leader goes.
"""

import asyncio
import logging
import signal

import aiohttp
from kubernetes.aio.client import ApiClient

from deltadeck_operator.api.names import Manifest
from deltadeck_operator.api.status import Status
from deltadeck_operator.controller.client import Api
from deltadeck_operator.controller.config import Config
from deltadeck_operator.controller.lease import Lease
from deltadeck_operator.controller.metrics import LEADER
from deltadeck_operator.controller.observer import Observer
from deltadeck_operator.controller.worker import Worker

log = logging.getLogger(__name__)

Key = tuple[str, str]
"""A resource's namespace and name."""


class Supervisor:
    def __init__(self, client: ApiClient, session: aiohttp.ClientSession, config: Config) -> None:
        self.config = config
        self._client, self._session = client, session
        self._workers: dict[Key, tuple[Worker, asyncio.Task[None]]] = {}
        self._leading = asyncio.Event()
        self._lease = Lease(self.api(config.own_namespace), config.lease, config.identity)

    def api(self, namespace: str) -> Api:
        return Api(self._client, namespace)

    def statuses(self) -> dict[Key, Status]:
        # The copy is one step for the interpreter: scrapes come from another thread.
        workers = self._workers.copy()
        return {key: worker.status for key, (worker, _) in workers.items() if worker.status}

    def resource_changed(self, key: Key, body: Manifest) -> None:
        if key not in self._workers:
            api, name = self.api(key[0]), key[1]
            worker = Worker(name, api, Observer(name, api, self._session), self.config)
            self._workers[key] = worker, asyncio.create_task(self._run(worker))
        self.notify(key, body)

    async def resource_deleted(self, key: Key) -> None:
        if key in self._workers:
            worker, task = self._workers.pop(key)
            task.cancel()
            await worker.release()

    def notify(self, key: Key, body: Manifest, departed_pod: bool = False) -> None:
        if key in self._workers:
            self._workers[key][0].notify(body, departed_pod)

    async def _run(self, worker: Worker) -> None:
        await self._leading.wait()
        await worker.run()

    async def campaign(self) -> None:
        """Waits for the lease and holds it. A replica that loses it exits, and is restarted."""
        try:
            await self._lease.acquire()
            log.info("leading")
            LEADER.set(1)
            self._leading.set()
            await self._lease.hold()
            log.error("lost the lease")
        except Exception:
            log.exception("the election failed")
        self._stop_workers()
        signal.raise_signal(signal.SIGTERM)

    def _stop_workers(self) -> None:
        self._leading.clear()
        for _, task in self._workers.values():
            task.cancel()

    async def resign(self) -> None:
        self._stop_workers()
        await self._lease.release()
