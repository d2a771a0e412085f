"""Resumes a run from one checkpoint, in the light of what the run remembers of earlier programs."""

from contextlib import suppress
from typing import NamedTuple

from deltadeck.errors import StateError
from deltadeck.log import log
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import RNG
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore.cache import Cache
from deltadeck.train.restore.restorer import Restorer
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.tensor_reader import Filled
from deltadeck.train.restore.values import read_value
from deltadeck.train.state import options
from deltadeck.train.state.options import Difference, Options
from deltadeck.train.state.run_memory import RUN, RunMemory
from deltadeck.train.state.training_state import State


class Terms(NamedTuple):
    """How to resume."""

    exclude: frozenset[str]
    options: str | None
    writer: bool
    first: bool
    """Whether this is a writer's first restore."""
    own: bool
    """Whether the checkpoint is in the run's own store."""
    cache: Cache | None


def resume(
    store: Store, source: Source, state: State, ranks: Ranks, scanner: DirtyScanner, terms: Terms
) -> Filled:
    restorer = Restorer(store, source, state, ranks)
    memory = ranks.each(lambda: _recall(store, source))
    repeated = set[str]()
    if terms.first and terms.own and memory:
        repeated = _repeated(restorer, state, ranks, memory, terms.exclude)
    adapters = state.without(terms.exclude - repeated | (set() if terms.writer else {RNG}))
    program = state.program_options(as_they_are=terms.options == "program")
    compared = {name: groups for name, groups in program.items() if name in adapters}
    changes = list(options.differences(compared, memory.options)) if memory else []
    if terms.first and terms.options is None:
        ranks.each(lambda: _refuse(store, changes))

    filled = restorer.run(adapters, scanner, optional=repeated & adapters.keys(), cache=terms.cache)

    remembered = memory.options if memory else {}
    if terms.options == "program":
        # A run of format 1, or an imported one, remembers nothing but the options that it has now.
        changes = list(options.differences(compared, remembered or options.options_of(adapters)))
        ranks.each(lambda: options.apply(changes, adapters))
        for change in changes[:1]:
            log.info("changing %s", _describe(change))
        remembered = {}
    kept = {name: groups for name, groups in remembered.items() if name in adapters}
    earlier = memory.excluded if memory and terms.own else {}
    state.memory = RunMemory(_overlay(program, kept), earlier | exclusions(state, terms.exclude))
    return filled


def exclusions(state: State, exclude: frozenset[str]) -> dict[str, str]:
    """What the run must remember as excluded, after a restore that was given these names."""
    return state.memory.excluded | {name: _kind(state, name) for name in exclude}


def _kind(state: State, name: str) -> str:
    return state.adapters[name].kind() if nodes.is_users(name) else ""


def _recall(store: Store, source: Source) -> RunMemory | None:
    with suppress(StateError):  # Its options differ from rank to rank, and so do the ranks.
        if source.has(RUN):
            return RunMemory.of(read_value(store, source, source.tree(RUN)))
    return None


def _repeated(
    restorer: Restorer, state: State, ranks: Ranks, memory: RunMemory, exclude: frozenset[str]
) -> set[str]:
    """The excluded members that this run has excluded before, and whose stored state fits."""
    names, fitting = state.parameter_names(), set[str]()

    def fits(name: str) -> bool:
        if memory.excluded.get(name) != _kind(state, name):
            return False
        if name not in names or not all(isinstance(key, int) for key in names[name]):
            return True
        groups = len(memory.options.get(name, ())) == len(state.program_options()[name])
        return groups and restorer.stored_names(name) == names[name]

    def orphaned(name: str) -> bool:
        """An optimizer's state is of no use beside a model that is not restored."""
        owners = {table.partition(".")[0] for table in names.get(name, {}).values()}
        return bool(owners & (exclude - fitting))

    for name in sorted(exclude):
        if not ranks.any(lambda name=name: not fits(name)):  # type: ignore[misc]
            members = state.adapters.keys() - state.without([name]).keys()
            with suppress(StateError):
                restorer.match({key: own for key, own in state.adapters.items() if key in members})
                fitting.add(name)
    repeated = {n for n in sorted(fitting) if not ranks.any(lambda n=n: orphaned(n))}  # type: ignore[misc]
    for name in sorted(repeated) if ranks.rank == 0 else ():
        log.info('this run has excluded "%s" once already, so it is restored', name)
    return repeated


def _refuse(store: Store, changes: list[Difference]) -> None:
    if changes:
        change = changes[0]
        raise StateError(
            f"the run in {store.uri} began with {change.option}={change.stored!r} in"
            f' "{change.optimizer}" ({change.group}), but this program has {change.program!r}.'
            " If this is another experiment, give it a store of its own. Else call"
            ' restore(options="stored") to keep the run\'s options, or restore(options="program")'
            " to change them"
        )


def _describe(change: Difference) -> str:
    return f'{change.option} of "{change.optimizer}" from {change.stored!r} to {change.program!r}'


def _overlay(program: Options, remembered: Options) -> Options:
    """The program's options, with the remembered value wherever there is one."""
    return {
        name: {key: own | remembered.get(name, {}).get(key, {}) for key, own in groups.items()}
        for name, groups in program.items()
    }
