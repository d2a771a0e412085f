"""Chooses one replica to lead, by a Lease.

The client's own election cannot create a Lease in release 37, and sets no timeout on a renewal.
"""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from deltadeck_operator.api.names import Manifest
from deltadeck_operator.controller.client import FAILURES, Api

log = logging.getLogger(__name__)

_DURATION_SECONDS = 15
# A leader gives up before the others may take over: its last try begins within 10 seconds.
_RENEW_DEADLINE_SECONDS = 8
_PERIOD_SECONDS = 2


class Lease:
    def __init__(self, api: Api, name: str, identity: str) -> None:
        self._api, self._name, self._identity = api, name, identity
        self._version, self._version_seen = "", 0.0

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(_PERIOD_SECONDS)

    async def hold(self) -> None:
        """Renews the lease, and returns once it is lost."""
        renewed = time.monotonic()
        while time.monotonic() - renewed < _RENEW_DEADLINE_SECONDS:
            await asyncio.sleep(_PERIOD_SECONDS)
            if await self._try():
                renewed = time.monotonic()

    async def release(self) -> None:
        """Spares the next leader the wait for the lease to lapse."""
        with suppress(*FAILURES):
            lease = await self._api.read("leases", self._name)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._api.call("PUT", "leases", self._name, lease | {"spec": {}})

    async def _try(self) -> bool:
        try:
            async with asyncio.timeout(2 * _PERIOD_SECONDS):
                return await self._claim()
        except FAILURES as error:
            log.info("the lease was not claimed: %r", error)
            return False

    async def _claim(self) -> bool:
        lease = await self._api.read("leases", self._name)
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION_SECONDS,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        if lease is None:
            await self._api.call(
                "POST", "leases", body={"metadata": {"name": self._name}, "spec": spec}
            )
        elif self._free(lease):
            # The resourceVersion in it makes this fail if another replica was quicker.
            await self._api.call("PUT", "leases", self._name, lease | {"spec": spec})
        else:
            return False
        return True

    def _free(self, lease: Manifest) -> bool:
        """By our own clock, since the holder's may differ."""
        if (version := lease["metadata"]["resourceVersion"]) != self._version:
            self._version, self._version_seen = version, time.monotonic()
        lapsed = time.monotonic() - self._version_seen > _DURATION_SECONDS
        return lapsed or lease["spec"].get("holderIdentity") in (None, self._identity)
