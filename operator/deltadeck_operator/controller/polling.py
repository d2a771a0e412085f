"""Asks the sidecars or the servers of one resource how they are doing."""

import asyncio
from datetime import UTC, datetime, timedelta

import aiohttp
import msgspec

_TIMEOUT = aiohttp.ClientTimeout(total=3)
_LARGEST_REPLY = 2**20
# One missed reply, from a busy or restarting pod, should not flip a condition.
_TRUSTED = timedelta(seconds=15)


class Poller[Reply]:
    def __init__(self, session: aiohttp.ClientSession, kind: type[Reply]) -> None:
        self._session, self._kind = session, kind
        self.replies: dict[str, Reply] = {}
        """The last reply from each pod that still answers, by its uid."""
        self.heard: dict[str, datetime] = {}
        """When each of those came."""

    async def poll(self, urls: dict[str, str]) -> None:
        """`urls` are by the uids of the pods."""
        await asyncio.gather(*(self._ask(uid, url) for uid, url in urls.items()))
        oldest = datetime.now(UTC) - _TRUSTED
        self.heard = {u: time for u, time in self.heard.items() if u in urls and time > oldest}
        self.replies = {uid: self.replies[uid] for uid in self.heard}

    async def _ask(self, uid: str, url: str) -> None:
        # The pod is a user's, so whatever answers there is not trusted to be small or well formed.
        # A server's certificate does not name its pod's address, and nothing secret is sent.
        request = self._session.get(url, timeout=_TIMEOUT, allow_redirects=False, ssl=False)
        try:
            async with request as response:
                reply = b""
                async for chunk in response.content.iter_any():
                    if len(reply := reply + chunk) > _LARGEST_REPLY:
                        return
            if response.ok:
                self.replies[uid] = msgspec.json.decode(reply, type=self._kind)
                self.heard[uid] = datetime.now(UTC)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return
