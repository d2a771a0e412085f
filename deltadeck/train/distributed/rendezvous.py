"""Makes the ranks' private gloo group.

Not by `new_group`, which waits half an hour in silence for a rank that never comes, and which after
a restart by torchrun may read the addresses that dead ranks left in the job's store.

Each rank publishes a fresh token, and rank 0 invites it under that token, so nothing stale is ever
believed. Only rank 0 looks at other ranks' keys, and gloo connects only the ranks that talk.
"""

import os
import secrets
import socket
import time
from typing import Any

import torch.distributed as dist

from deltadeck.errors import ConfigError
from deltadeck.log import log

_NAMED_RANKS = 20
"""How many absent ranks a message names."""


def rendezvous(rank: int, count: int, quiet: float, timeout: float) -> Any:
    """Wait for every rank: with a warning after `quiet` seconds, and an error after `timeout`."""
    within = dist.PrefixStore  # type: ignore[attr-defined]
    store = within("deltadeck", dist.distributed_c10d._get_default_store())
    party = _Member(store, rank) if rank else _Leader(store, count)
    started, warned = time.monotonic(), False
    while not (group_id := party.poll()):
        waited = time.monotonic() - started
        if waited > (timeout if warned else quiet):
            cause = (
                f"rank {rank} has waited {waited:.0f} s for rank(s) {party.absent()} to make their"
                " Checkpointer. Make it on every rank, or read on one with deltadeck.load()"
            )
            if warned:
                party.withdraw()
                raise ConfigError(f"{cause}; if they are only slow, raise `timeout`")
            log.warning("%s", cause)
            warned = True
        time.sleep(min(0.002 + waited / 20, 0.5))
    return dist.ProcessGroupGloo(within(group_id, store), rank, count, _options())


class _Leader:
    """Rank 0's side. Its token names the group."""

    def __init__(self, store: Any, count: int) -> None:
        self._store, self._id = store, secrets.token_hex(8)
        self._others = range(1, count)
        self._absent = list(self._others)
        store.set(f"{self._id}/absent", self.absent())

    def poll(self) -> str | None:
        """The group's id, once every rank is there."""
        store, before = self._store, self._absent
        self._absent = [rank for rank in before or self._others if not self._is_present(rank)]
        if not self._absent:  # One that came early may have given up since.
            if store.check([f"{self._id}/present/{rank}" for rank in self._others]):
                store.set(f"{self._id}/complete", "1")
                return self._id
        elif self._absent != before:
            store.set(f"{self._id}/absent", self.absent())
        for rank in self._absent:
            if store.check([f"token/{rank}"]):
                store.set(f"invitation/{store.get(f'token/{rank}').decode()}", self._id)
        return None

    def absent(self) -> str:
        more = len(self._absent) - _NAMED_RANKS
        return f"{self._absent[:_NAMED_RANKS]}" + (f" and {more} more" if more > 0 else "")

    def withdraw(self) -> None:
        """A later attempt has another id, and invites the ranks again."""

    def _is_present(self, rank: int) -> bool:
        return bool(self._store.check([f"{self._id}/present/{rank}"]))


class _Member:
    """The side of any other rank."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank, self._token = store, rank, secrets.token_hex(8)
        self._id: str | None = None
        store.set(f"token/{rank}", self._token)

    def poll(self) -> str | None:
        """The group's id, once every rank is there."""
        store, invitation = self._store, f"invitation/{self._token}"
        if self._id and store.check([f"{self._id}/complete"]):
            return self._id
        if store.check([invitation]) and (group_id := store.get(invitation).decode()) != self._id:
            self._id = group_id
            store.set(f"{group_id}/present/{self._rank}", "1")
        return None

    def absent(self) -> str:
        return str(self._store.get(f"{self._id}/absent").decode()) if self._id else "[0]"

    def withdraw(self) -> None:
        self._store.delete_key(f"{self._id}/present/{self._rank}")


def _options() -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options, interface = gloo._Options(), _interface()
    options._timeout = dist.default_pg_timeout
    options._devices = [
        gloo.create_device(interface=interface, lazy_init=True)
        if interface
        else gloo.create_default_device(lazy_init=True)
    ]
    return options


def _interface() -> str | None:
    """The network interface that gloo is told to use, or else the one that NCCL is."""
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        return named.partition(",")[0]
    # NCCL takes prefixes, whole names after "=", and what to avoid after "^".
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not wanted or wanted.startswith("^"):
        return None
    names = [name for _, name in socket.if_nameindex()]
    for prefix in wanted.removeprefix("=").split(","):
        for name in names:
            if name == prefix or (name.startswith(prefix) and not wanted.startswith("=")):
                return name
    return None
