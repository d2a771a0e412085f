"""What `Checkpointer.restore` reads: which store, which checkpoint, and which members of the state.

A program that is started again makes the same call again. So a writer's first restore does not
repeat what the run has already done: a rollback in a pod, an `exclude`, or an `init_from`.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from deltadeck.errors import ConfigError, NoCheckpoint
from deltadeck.log import log
from deltadeck.store.backends.interface import Store
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format.keys import Point
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore.restorer import restore
from deltadeck.train.restore.source import Choice, check_step
from deltadeck.train.state.training_state import State
from deltadeck.units import format_size


class Request(NamedTuple):
    """The arguments of `Checkpointer.restore`."""

    step: int | None
    exclude: frozenset[str]
    options: str | None

    @classmethod
    def of(
        cls, state: State, step: int | None, exclude: Iterable[str], options: str | None
    ) -> "Request":
        """Check the arguments. Nothing is read or changed."""
        if options not in (None, "stored", "program"):
            raise ConfigError(f'options is {options!r}; write "stored" or "program"')
        excluded = frozenset([exclude] if isinstance(exclude, str) else exclude)
        state.without(excluded)
        return cls(check_step(step), excluded, options)


class Restored(NamedTuple):
    step: int
    fork: Point | None
    """The checkpoint of the run's own store that was restored, where the next timeline starts."""
    rollback: tuple[str, int] | None
    """The workload and step of a rollback in a pod, for the next timeline to record."""
    head: Point | None
    """The newest checkpoint that the restore saw in the run's own store."""


def restore_run(
    store: Store,
    state: State,
    ranks: Ranks,
    scanner: DirtyScanner,
    request: Request,
    *,
    init_from: Uri | None,
    writer: bool,
    workload: str | None,
) -> Restored:
    """Restore on all ranks. After any error the state may be partly overwritten.

    `workload` is None outside a pod.
    """
    started, step, adapters = time.perf_counter(), request.step, state.without(request.exclude)
    first = writer and not state.restored
    own_step = None if first and init_from else step
    rollback = None
    if first and own_step is not None and workload is not None:
        rollback = workload, own_step
    heads: list[Point | None] = [None]

    def choose(catalog: Catalog) -> Choice | None:
        heads[0] = catalog.head
        if catalog.head is None:
            return None
        if rollback in catalog.timeline(catalog.head.timeline).rollbacks:
            log.info("the rollback to step %d has been made; resuming after it", step)
            return Choice.of(catalog, None)
        return Choice.of(catalog, own_step)

    scanner.shards.clear()
    origin, done = store, restore(store, choose, adapters, ranks, scanner)
    fork = done[0].checkpoint.point if done else None
    if not done and init_from:
        origin = open_store(init_from)
        done = restore(origin, lambda c: Choice.of(c, step), adapters, ranks, scanner)
    if done:
        (choice, filled), seconds = done, time.perf_counter() - started
        log.info(
            "resumed at step %d from %s (read %s in %.2f s; %d of %d objects written by merges)",
            *(choice.checkpoint.step, origin.uri, format_size(filled.size), seconds),
            *(filled.merged_objects, filled.objects),
        )
    elif step:
        raise NoCheckpoint(f"{store.uri} holds no checkpoint, so none of step {step}")
    else:
        log.info("%s holds no checkpoint; starting at step 0", store.uri)
    state.restored = True
    head = ranks.lead(lambda: heads[0])
    return Restored(done[0].checkpoint.step if done else 0, fork, rollback, head)
