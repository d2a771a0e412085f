"""Finding the store and the sidecar, in a pod or outside one."""

import os

import torch

from deltadeck import settings
from deltadeck.errors import ConfigError
from deltadeck.staging import protocol
from deltadeck.staging.hosts import ChildHost, Host, PodHost
from deltadeck.staging.lane import Lane
from deltadeck.staging.link import Link
from deltadeck.store.backends.uri import Uri, normalize
from deltadeck.train.distributed.ranks import Ranks


def in_pod() -> bool:
    return bool(os.environ.get(settings.STAGING))


def resolve_uri(given: Uri | None, read_only: bool) -> str:
    """A reader in a pod may look at any store; a writer has only its sidecar's."""
    injected = os.environ.get(settings.URI)
    if given is None:
        if not injected:
            raise ConfigError(
                "no store is given: pass a folder or s3:// URI, or give the pod the label"
                " deltadeck.io/checkpoint"
            )
        return normalize(injected)
    uri = normalize(given)
    if injected and in_pod() and not read_only and uri != normalize(injected):
        raise ConfigError(
            f"the program asks for {uri} but the pod's DeltaCheckpoint gives {injected}; leave the"
            " uri out"
        )
    return uri


def attach(uri: str, state_bytes: int, ranks: Ranks, timeout: float) -> tuple[Host, Lane]:
    """Lease a lane. Returns once what earlier trainers handed over, on any rank, is durable."""
    hosts: list[Host] = []
    lanes: list[Lane] = []

    def find() -> str:
        pod = os.environ.get(settings.STAGING)
        hosts.append(PodHost(pod) if pod else ChildHost(uri, state_bytes))
        return hosts[0].name

    def lease() -> None:
        own = [rank for rank, name in enumerate(names) if name == hosts[0].name]
        device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cpu"
        lane = own.index(ranks.rank)
        request = protocol.Attach(protocol.VERSION, uri, lane, len(own), ranks.rank, device)
        lanes.append(Lane(Link(hosts[0], request, timeout)))

    try:
        names = ranks.gather(find)
        ranks.gather(lease)
    except BaseException:
        for lane in lanes:
            lane.close()
        for host in hosts:
            host.stop(1)
        raise
    return hosts[0], lanes[0]
