"""One budget for the memory that requests and replies hold while they cross the network."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

_WAIT_SECONDS = 1.0
"""How long a reply waits for room before the slowest client is dropped for it."""
_POLL_SECONDS = 0.005


class Client(Protocol):
    def drop(self) -> None:
        """Close the connection at once, and release what it holds."""


class Budget:
    """For use on one event loop."""

    def __init__(self, limit: int, on_drop: Callable[[], None]) -> None:
        self._limit, self._on_drop = limit, on_drop
        self._total = 0
        self._building: dict[Client, int] = {}
        self._moving: dict[Client, int] = {}
        """The clients that hold bytes, from the one whose bytes last moved longest ago."""
        self._turn = asyncio.Lock()

    async def reserve(self, client: Client, size: int) -> None:
        """Make room for a reply that is about to be built. A lone one always fits."""
        deadline = time.monotonic() + _WAIT_SECONDS
        async with self._turn:
            while self._total and self._total + size > self._limit:
                if time.monotonic() < deadline or not self._drop_slowest(client):
                    await asyncio.sleep(_POLL_SECONDS)
            self._building[client] = size
            self._total += size

    def hold(self, client: Client, size: int) -> None:
        """Note that a client's bytes have moved, and that it now holds this many."""
        self.release(client)
        self._moving[client] = size
        self._total += size
        while self._total > self._limit and self._drop_slowest(client):
            pass

    def release(self, client: Client) -> None:
        self._total -= self._building.pop(client, 0) + self._moving.pop(client, 0)

    def _drop_slowest(self, spared: Client) -> bool:
        slowest = next((client for client in self._moving if client is not spared), None)
        if slowest is not None:
            self.release(slowest)
            slowest.drop()
            self._on_drop()
        return slowest is not None
