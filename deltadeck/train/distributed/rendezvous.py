"""Makes the ranks' private gloo group.

Not by `new_group`, which waits half an hour in silence for a rank that never comes, and which after
a restart by torchrun may read the addresses that dead ranks left in the job's store.
"""

import secrets
import time
from typing import Any

import torch.distributed as dist

from deltadeck.errors import ConfigError
from deltadeck.log import log


def rendezvous(rank: int, count: int, quiet: float, timeout: float) -> Any:
    """Wait for every rank: with a warning after `quiet` seconds, and an error after `timeout`."""
    within = dist.PrefixStore  # type: ignore[attr-defined]
    store = within("deltadeck", dist.distributed_c10d._get_default_store())
    token, started, warned = secrets.token_hex(8), time.monotonic(), False
    store.set(f"token/{rank}", token)
    while True:
        rendezvous_id, absent = _call_roll(store, token, rank, count)
        if not absent:
            return dist.ProcessGroupGloo(
                within(rendezvous_id, store), rank, count, dist.default_pg_timeout
            )
        waited = time.monotonic() - started
        if waited > (timeout if warned else quiet):
            cause = (
                f"rank {rank} has waited {waited:.0f} s for rank(s) {absent} to make their"
                " Checkpointer. Make it on every rank, or read on one with deltadeck.load()"
            )
            if warned:
                store.delete_key(f"{rendezvous_id}/present/{rank}")
                raise ConfigError(f"{cause}; if they are only slow, raise `timeout`")
            log.warning("%s", cause)
            warned = True
        time.sleep(min(0.002 + waited / 20, 0.5))


def _call_roll(store: Any, token: str, rank: int, count: int) -> tuple[str, list[int]]:
    """The room, which is rank 0's token, and the ranks that are not in it yet.

    Rank 0 tells each rank of it under that rank's own token, so nothing stale is ever believed.
    """
    if rank and not store.check([f"room/{token}"]):
        return "", [0]
    rendezvous_id = store.get(f"room/{token}").decode() if rank else token
    keys = [f"{rendezvous_id}/present/{other}" for other in range(count)]
    store.set(keys[rank], "1")
    absent = [] if store.check(keys) else [r for r, k in enumerate(keys) if not store.check([k])]
    for other in absent if rank == 0 else ():
        if store.check([f"token/{other}"]):
            store.set(f"room/{store.get(f'token/{other}').decode()}", rendezvous_id)
    return rendezvous_id, absent
