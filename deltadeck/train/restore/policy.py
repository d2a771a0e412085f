"""What `Checkpointer.restore` reads: which store, which checkpoint, and which members of the state.

A program that is started again makes the same call again. So a writer's first restore does not
repeat what the run has already done: a rollback in a pod, an `exclude`, or an `init_from`.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from deltadeck.errors import ConfigError, NoCheckpoint, StateError
from deltadeck.log import log
from deltadeck.store.backends.interface import Store
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog.catalog import Catalog, check_step
from deltadeck.store.format.keys import Point
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.process import collector_paused
from deltadeck.train.restore.adapting.warming import warm_start
from deltadeck.train.restore.cache import Cache
from deltadeck.train.restore.choosing import Choose, Chosen, read_chosen
from deltadeck.train.restore.resuming import Terms, exclusions, resume
from deltadeck.train.restore.source import Choice
from deltadeck.train.restore.tensor_reader import Filled
from deltadeck.train.restore.warm_start import WarmStart
from deltadeck.train.state.run_memory import RunMemory
from deltadeck.train.state.training_state import State
from deltadeck.units import format_size


class Request(NamedTuple):
    """The arguments of `Checkpointer.restore`."""

    step: int | str | None
    exclude: frozenset[str]
    options: str | None

    @classmethod
    def of(
        cls, state: State, step: int | str | None, exclude: Iterable[str], options: str | None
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
    read: dict[str, int]
    """The bytes that were read from the "cache" and from the "store"."""


class _Rollback(NamedTuple):
    record: tuple[str, int]
    step: int | str


@collector_paused()
def restore_run(
    store: Store,
    state: State,
    ranks: Ranks,
    scanner: DirtyScanner,
    request: Request,
    *,
    init_from: Uri | WarmStart | None,
    writer: bool,
    workload: str | None,
    cache: Cache | None = None,
    rollback: tuple[str, int] | None = None,
) -> Restored:
    """Restore on all ranks. After any error the state may be partly overwritten.

    `workload` is None outside a pod. `rollback` is the name and step of one that the pod's
    resource asks for.
    """
    started, first = time.perf_counter(), writer and not state.restored
    terms = Terms(request.exclude, request.options, writer, first, own=True, cache=cache)
    # A step names one of `init_from`'s, unless that is a WarmStart with a step of its own.
    has_step = isinstance(init_from, WarmStart) and init_from.step is not None
    names_origin = init_from and not has_step
    step = None if first and names_origin else request.step
    wishes = [_Rollback(rollback, rollback[1])] if first and rollback else []
    own_wish = None
    if first and step is not None and workload is not None:
        # A tag may move, so a rollback to it is recorded by its name.
        record = (f"{workload}@{step}", 0) if isinstance(step, str) else (workload, step)
        wishes.append(own_wish := _Rollback(record, step))
    making: list[tuple[str, int] | None] = [None]
    read: dict[str, int] = {}

    def choose(catalog: Catalog) -> Choice | None:
        making[0] = None
        if catalog.head is None:
            return None
        for wish in wishes:
            if wish.record not in catalog.rollbacks:
                making[0] = wish.record
                return Choice.of(catalog, wish.step)
            log.info("the rollback to step %s has been made; resuming after it", wish.step)
        return Choice.of(catalog, None if first and workload is not None else step)

    def resume_from(origin: Store, choose: Choose, terms: Terms) -> Chosen[Filled] | None:
        done = read_chosen(
            origin, ranks, choose, lambda s: resume(origin, s, state, ranks, scanner, terms)
        )
        if done:
            filled, seconds = done.result, time.perf_counter() - started
            read.update(cache=filled.cached, store=filled.size - filled.cached)
            cached, stored = map(format_size, read.values())
            sources = f"{cached} from the node's copy and {stored} from the store"
            merged = f"{filled.merged_objects} of {filled.objects} objects written by merges"
            log.info(
                "resumed at step %d from %s (read %s in %.2f s; %s)",
                *(done.checkpoint.step, origin.uri, format_size(filled.size), seconds),
                sources if terms.cache else merged,
            )
        return done

    scanner.shards.clear()
    restored = Restored(0, None, own_wish and own_wish.record, None, read)
    if done := resume_from(store, choose, terms):
        made = ranks.lead(lambda: making[0]) if first else None
        restored = Restored(done.checkpoint.step, done.checkpoint.point, made, done.head, read)
    elif step and not names_origin:
        raise NoCheckpoint(f"{store.uri} holds no checkpoint, so none of step {step}")
    elif isinstance(init_from, WarmStart):
        _start_warm(init_from, state, ranks, scanner, request)
    elif init_from:
        origin = ranks.each(lambda: open_store(init_from))
        done = resume_from(
            origin, lambda c: Choice.of(c, request.step), terms._replace(own=False, cache=None)
        )
        restored = restored._replace(step=done.checkpoint.step if done else 0)
    else:
        log.info("%s holds no checkpoint; starting at step 0", store.uri)
    for name in sorted(state.torn):
        raise StateError(
            f'a restore that failed has partly overwritten "{name}", and this one leaves it so;'
            " restore it from a checkpoint, or make it anew with a new Checkpointer"
        )
    if not done:
        state.memory = RunMemory(state.program_options(), exclusions(state, request.exclude))
    state.restored = True
    return restored


def _start_warm(
    start: WarmStart, state: State, ranks: Ranks, scanner: DirtyScanner, request: Request
) -> None:
    started, origin = time.perf_counter(), ranks.each(lambda: open_store(start.uri))
    step = request.step if start.step is None else start.step
    done = read_chosen(
        origin,
        ranks,
        lambda catalog: Choice.of(catalog, step),
        lambda source: warm_start(origin, source, state, ranks, scanner, start, request.exclude),
    )
    if done and ranks.rank == 0:
        log.info(
            "warm start from step %d of %s (read %s in %.2f s); %s",
            *(done.checkpoint.step, origin.uri, format_size(done.result.size)),
            *(time.perf_counter() - started, done.result.text),
        )
