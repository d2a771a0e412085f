"""Asks the sidecars of one resource how they are doing."""

import asyncio
import time

import aiohttp
import msgspec

from deltadeck.reports import SidecarStatus
from deltadeck_operator.api.pods import Pod

_TIMEOUT = aiohttp.ClientTimeout(total=3)
_LARGEST_REPLY = 2**20
# One missed reply, from a busy or restarting sidecar, should not flip a condition.
_TRUSTED_SECONDS = 15


class Sidecars:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._heard: dict[str, tuple[float, SidecarStatus]] = {}

    @property
    def replies(self) -> dict[str, SidecarStatus]:
        """The last reply from each pod that still answers, by its uid."""
        return {uid: reply for uid, (_, reply) in self._heard.items()}

    async def poll(self, pods: list[Pod]) -> None:
        urls = {pod.uid: url for pod in pods if (url := pod.status_url)}
        await asyncio.gather(*(self._ask(uid, url) for uid, url in urls.items()))
        oldest = time.monotonic() - _TRUSTED_SECONDS
        self._heard = {
            u: heard for u, heard in self._heard.items() if u in urls and heard[0] > oldest
        }

    async def _ask(self, uid: str, url: str) -> None:
        # The pod is a user's, so whatever answers there is not trusted to be small or well formed.
        try:
            async with self._session.get(url, timeout=_TIMEOUT, allow_redirects=False) as response:
                reply = b""
                async for chunk in response.content.iter_any():
                    if len(reply := reply + chunk) > _LARGEST_REPLY:
                        return
            if response.ok:
                self._heard[uid] = time.monotonic(), msgspec.json.decode(reply, type=SidecarStatus)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return
