"""Finding the store and the sidecar, in a pod or outside one."""

import os
import secrets
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from deltadeck import settings
from deltadeck.errors import ConfigError, StoreError
from deltadeck.staging import protocol
from deltadeck.staging.hosts import ChildHost, Host, PodHost
from deltadeck.staging.lane import Lane
from deltadeck.staging.link import Link
from deltadeck.store.backends.interface import Store
from deltadeck.store.backends.probe import PROBE, probe
from deltadeck.store.backends.uri import Uri, normalize
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.termination import termination


@dataclass(frozen=True)
class Attachment:
    """A trainer's sidecar, and its lane there."""

    host: Host
    lane: Lane

    def close(self, sidecar_timeout: float) -> None:
        self.lane.close()
        self.host.stop(sidecar_timeout)


def in_pod() -> bool:
    return bool(os.environ.get(settings.STAGING))


def resolve_uri(given: Uri | None, read_only: bool) -> str:
    """A reader in a pod may look at any store; a writer has only its sidecar's."""
    injected = os.environ.get(settings.URI)
    if given is None and not injected:
        raise ConfigError(
            "no store is given: pass a folder or a bucket's URI, or give the pod the label"
            " deltadeck.io/checkpoint"
        )
    uri = normalize(injected or "") if given is None else normalize(given)
    if injected and not read_only:
        if in_pod() and uri != normalize(injected):
            raise ConfigError(
                f"the program asks for {uri} but the pod's DeltaCheckpoint gives {injected}; leave"
                " the uri out"
            )
        if os.environ.get(settings.READER) and uri == normalize(injected):
            raise ConfigError(
                f"this pod has the label deltadeck.io/read, so it may not train into {uri}; pass"
                " read_only=True, or give it another store"
            )
    return uri


def attach(
    store: Store, state_bytes: int, device: str, ranks: Ranks, timeout: float, cache: Path | None
) -> Attachment:
    """Try the store and get a lane, once what earlier trainers left on any rank is durable."""
    pod = os.environ.get(settings.STAGING)
    if not pod:  # An orphaned sidecar may take up our settings, so they must be known to work.
        _try_store(store, ranks)
    with ExitStack() as undo:

        def find_host() -> Host:
            host = PodHost(pod) if pod else ChildHost(store.uri, state_bytes, cache)
            undo.callback(host.stop, 1)
            return host

        def open_lane() -> Lane:
            request = protocol.Attach(
                protocol.VERSION, store.uri, number, lanes, ranks.rank, device, ranks=ranks.count
            )
            lane = Lane(Link(host, request, timeout, termination.request))
            undo.callback(lane.close)
            return lane

        host = ranks.each(find_host)
        number, lanes = ranks.assign(lambda: host.name, _number_lanes)
        lane = ranks.each(open_lane)
        if pod:  # The sidecar has tried it first, so that a failure shows in the resource.
            _try_store(store, ranks)
        undo.pop_all()
    return Attachment(host, lane)


def _number_lanes(hosts: list[str]) -> list[tuple[int, int]]:
    """For each rank, its lane's number and how many lanes its sidecar has."""
    counts: dict[str, int] = {}
    numbers = []
    for host in hosts:
        numbers.append(counts.get(host, 0))
        counts[host] = numbers[-1] + 1
    return [(number, counts[host]) for number, host in zip(numbers, hosts, strict=True)]


def _try_store(store: Store, ranks: Ranks) -> None:
    """Rank 0 probes the store, and every other rank must find an object that it has just written.

    Comparing URIs would not do: one path can be a different disk on each node.
    """
    ranks.lead(lambda: probe(store))
    if ranks.count == 1:
        return

    def write() -> tuple[str, str]:
        key = f"{PROBE}-{secrets.token_hex(8)}"
        store.put(key, b"")
        return store.uri, key

    def look() -> None:
        cause = ""
        try:
            if store.exists(key):
                return
        except StoreError as error:
            if not store.uri.startswith("/") and store.uri == uri:
                raise
            cause = f" ({error})"
        raise ConfigError(
            f"rank {ranks.rank} does not find in {store.uri} what rank 0 wrote to {uri}{cause}; "
            + ("use a store that every node shares" if store.uri == uri else "give all one store")
        )

    uri, key = ranks.lead(write)
    try:
        ranks.each(look)
    finally:
        with suppress(StoreError):
            store.delete([] if ranks.rank else [key])
