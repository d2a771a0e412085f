"""Puts `deltadeck serve` together: a replica, and one process or several that answer from it."""

import resource
from collections.abc import Callable

from deltadeck.log import log
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.http import listener
from deltadeck.serve.http.endpoint import Endpoint, Limits
from deltadeck.serve.http.listener import Certificate
from deltadeck.serve.http.metrics import Traffic
from deltadeck.serve.http.workers import WorkerPool
from deltadeck.serve.replica import Replica


def run(
    tiers: Tiers,
    make_replica: Callable[[WorkerPool | None], Replica],
    *,
    host: str,
    port: int,
    workers: int,
    token: str | None,
    certificate: Certificate | None,
    limits: Limits,
) -> None:
    """Serve until SIGTERM or SIGINT."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sockets, traffic = listener.bind(host, port, workers), Traffic(workers)

    def make_endpoint(number: int) -> Endpoint:
        traffic.become(number)
        return Endpoint(tiers, token, limits._replace(memory=limits.memory // workers), traffic)

    pool = WorkerPool(tiers, make_endpoint, sockets, certificate) if workers > 1 else None
    replica = None
    try:
        replica = make_replica(pool)
        replica.follow(at_once=True)
        log.info("listening on %s port %d", host or "every address,", port)
        if pool:
            pool.wait()
        else:
            endpoint = make_endpoint(0)
            endpoint.stats = replica.stats
            listener.run(endpoint, sockets[0], certificate)
    finally:
        if replica:
            replica.stop()
        if pool:
            pool.close()
    replica.close()
