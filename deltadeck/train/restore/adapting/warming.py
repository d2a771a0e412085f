"""Carries out a WarmStart on every rank. No tensor is written to until all of it is planned."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from more_itertools import flatten

from deltadeck.errors import ConfigError, StateError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.train.capture.engines import wait_for_gpus
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore import advice
from deltadeck.train.restore.adapting import warm_names
from deltadeck.train.restore.adapting.carried_state import CarriedState, Parameter
from deltadeck.train.restore.adapting.raw_ids import Rekeyed, rekey
from deltadeck.train.restore.adapting.stored_states import StoredStates
from deltadeck.train.restore.adapting.transfers import RowMap, StoredTensor, Transfer, run_transfers
from deltadeck.train.restore.matching import LiveForm, peek
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.warm_start import WarmStart
from deltadeck.train.state import tree
from deltadeck.train.state.adapters import Adapter, ModuleAdapter, OptimizerAdapter, TensorAdapter
from deltadeck.train.state.training_state import State


class Summary(NamedTuple):
    size: int
    """The bytes that this rank read."""
    text: str


def warm_start(
    store: Store,
    source: Source,
    state: State,
    ranks: Ranks,
    scanner: DirtyScanner,
    start: WarmStart,
    exclude: frozenset[str],
) -> Summary:
    """`exclude` names members of the state, as `restore` takes them."""
    plan = ranks.each(lambda: _Plan(store, source, state, start, exclude))
    live, optimizers = ranks.decide(plan.own_names, _union)
    ranks.each(lambda: plan.complete(live, optimizers))
    notes = ranks.decide(lambda: plan.notes, _merge_notes)
    state.torn |= plan.members()
    size = run_transfers(store, ranks, scanner, plan.transfers)
    ranks.each(plan.hand_over)
    state.torn -= plan.members()
    parts = [f"{kind}: {advice.listed(names)}" for kind, names in notes.items() if names]
    return Summary(size, "; ".join(parts))


def _union(views: list[tuple[list[str], list[str]]]) -> tuple[list[str], list[str]]:
    live, optimizers = (list(dict.fromkeys(flatten(own))) for own in zip(*views, strict=True))
    return live, optimizers


def _merge_notes(views: list[dict[str, list[str]]]) -> dict[str, list[str]]:
    return {kind: list(dict.fromkeys(flatten(own[kind] for own in views))) for kind in views[0]}


class _Plan:
    def __init__(
        self, store: Store, source: Source, state: State, start: WarmStart, exclude: frozenset[str]
    ) -> None:
        self._store, self._source, self._state, self._start = store, source, state, start
        self._taken = state.without(exclude)
        self._models = _of_kind(state.adapters, ModuleAdapter, TensorAdapter)
        wait_for_gpus()
        self._live = peek(self._models)
        self._states = StoredStates(store, source)
        self._parameters: dict[str, Parameter] = {}
        self._stored_names: dict[str, list[str]] = {}
        """For each tensor that is loaded, the stored names of all that are tied to it."""
        self._rekeyed: dict[str, Rekeyed] = {}
        self._carried: dict[str, CarriedState] = {}
        self.transfers: list[Transfer] = []
        kinds = "loaded", "grown", "renumbered", "cast", "new", "excluded", "left out"
        self.notes: dict[str, list[str]] = {kind: [] for kind in (*kinds, "fresh optimizer state")}

    def own_names(self) -> tuple[list[str], list[str]]:
        return list(self._live.tensors), list(_of_kind(self._state.adapters, OptimizerAdapter))

    def complete(self, live: list[str], optimizers: list[str]) -> None:
        stored, step = self._states.tensors, self._source.step
        names = warm_names.resolve(self._start, dict.fromkeys(live), optimizers, stored, step)
        taken = {n for n, (_, path) in self._live.tensors.items() if path[0] in self._taken}
        for name in names.missing:
            if name in taken and self._live.pieces[name]:
                raise warm_names.lacking(name, stored, step)
        taken -= self._plan_id_maps(taken, names)
        # Of tensors that share memory, the one with a row map says how it is read.
        ties: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._live.tensors, key=lambda name: name not in names.renumbered):
            if name in taken and name in names.origins:
                pieces = self._live.pieces[name]
                ties[(pieces[0].tied_to if pieces else None) or name].append(name)
        for first, *others in ties.values():
            self._plan_tensor(first, names.origins[first], names.renumbered.get(first))
            for name in others:
                self._check_tie(name, first, names.origins)
                self._parameters[name] = self._parameters[first]
            origins = [names.origins[name] for name in (first, *others)]
            self._stored_names.update(dict.fromkeys((first, *others), origins))
        for name, adapter in _of_kind(self._taken, OptimizerAdapter).items():
            if name not in names.excluded:
                self._plan_optimizer(name, adapter)
        members = {name.partition(".")[0] for name in [*live, *self._start.rename]}
        not_taken = self._state.adapters.keys() - members
        self.notes["new"] = names.new
        self.notes["excluded"] = [n for n in (*live, *optimizers) if n in names.excluded]
        self.notes["left out"] = [n for n in names.gone if n.partition(".")[0] not in not_taken]

    def members(self) -> set[str]:
        """The members of the state that are written to."""
        return {name for name in self._models if name in self._taken} | self._carried.keys()

    def hand_over(self) -> None:
        """Give the models and optimizers their own state dicts back, so that they take note."""
        live = self._live
        for rekeyed in self._rekeyed.values():
            rekeyed.write(live)
        for name, adapter in self._models.items():
            node = live.trees[name]
            own = [path for _, path in nodes.tables_in(node, ())]
            copied = adapter.transparent() and all(len(path) <= 1 for path in own)
            if name in self._taken and not copied:
                adapter.load(tree.unflatten(node, lambda table: live.tensors[table.name][0]))
        for name, carried in self._carried.items():
            adapter = self._taken[name]
            adapter.load(carried.merge_into(adapter.peek()))
            carried.set_steps()

    def _plan_id_maps(self, taken: set[str], names: warm_names.Names) -> set[str]:
        """Plan the tables whose rows follow raw ids. Returns the tensors that this sets."""
        for member, adapter in self._models.items():
            for own in adapter.id_maps():
                table, prefix = f"{member}.{own.table}", f"{member}.{own.prefix}"
                parts = [table, *(name for name in self._live.tensors if name.startswith(prefix))]
                loaded = [name in taken and name in names.origins for name in parts]
                if any(loaded) and not all(loaded):
                    raise ConfigError(
                        f"{table} means something only with its ids, {prefix}*; rename, exclude or"
                        " list as new both or neither"
                    )
                if table in names.renumbered:
                    raise ConfigError(f"the rows of {table} follow its ids; take it out of rows=")
                if all(loaded):
                    self._rekeyed[table] = rekey(
                        self._store,
                        self._source,
                        self._live,
                        member,
                        own,
                        names.origins.__getitem__,
                    )
        return {name for rekeyed in self._rekeyed.values() for name in rekeyed.tensors}

    def _plan_tensor(self, name: str, origin: str, rows: str | None) -> None:
        form, stored = LiveForm.of(self._live.tensors[name][0], name), self._stored(name, origin)
        difference = advice.difference(name, form, stored, self._source.step)
        if len(form.shape) != len(stored.shape) or form.shape[1:] != stored.shape[1:]:
            raise StateError(f"{difference}; only rows may change, so list it in exclude=")
        old_rows = self._rekeyed[name].old_rows if name in self._rekeyed else None
        if rows is not None:
            old_rows = self._row_map(name, rows, form, stored)
        if old_rows is None and form.shape < stored.shape:
            raise StateError(f"{difference}; say in rows= which old row each of today's is")
        if form.dtype != stored.dtype:
            if not self._start.cast:
                difference = advice.difference(
                    name, form._replace(shape=stored.shape), stored, self._source.step
                )
                raise StateError(f"{difference}; convert it with cast=True")
            self.notes["cast"].append(f"{name} (from {stored.dtype})")
        if old_rows:
            self.notes["renumbered"].append(name)
        elif form.shape != stored.shape:
            self.notes["grown"].append(f"{name} ({stored.shape[0]:,} to {form.shape[0]:,} rows)")
        else:
            self.notes["loaded"].append(name)
        self._parameters[name] = Parameter(name, form, stored, old_rows)
        self.transfers.append(Transfer(stored, self._live.pieces[name], old_rows))

    def _stored(self, name: str, origin: str) -> StoredTensor:
        try:
            return StoredTensor(self._source, origin)
        except StateError:
            # Each rank has its own batch statistics. On other ranks, take rank 0's, as DDP does.
            if name.endswith((".running_mean", ".running_var", ".num_batches_tracked")):
                return StoredTensor(self._source, origin, rank=0)
            raise

    def _row_map(self, name: str, key: str, form: LiveForm, stored: StoredTensor) -> RowMap:
        numbers = self._start.rows[key]
        if form.shape[:1] != (len(numbers),):
            raise ConfigError(
                f'rows["{key}"] has {len(numbers):,} numbers, but {name} has shape {form.shape};'
                " give one for each of its rows"
            )
        if (largest := numbers.max(initial=-1)) >= stored.shape[0]:
            raise ConfigError(
                f'rows["{key}"] names row {largest:,}, but {stored.name} has {stored.shape[0]:,}'
                f" rows at step {self._source.step}"
            )
        return numbers.__getitem__

    def _check_tie(self, name: str, first: str, origins: dict[str, str]) -> None:
        boxes = [piece.box for piece in self._live.pieces[name]]
        both = (StoredTensor(self._source, origins[own]).shards(boxes) for own in (name, first))
        if len({frozenset((shard.box, shard.digest) for shard in own) for own in both}) > 1:
            raise StateError(
                f"{name} shares its memory with {first}, but step {self._source.step} holds"
                " different values for them; list one of them in exclude="
            )

    def _plan_optimizer(self, member: str, adapter: OptimizerAdapter) -> None:
        carried = CarriedState(self._store, self._source, self._states, member, adapter)
        for key, name in self._state.parameter_names()[member].items():
            if name in self._parameters and carried.keeps_state(key):
                if found := self._states.find(self._stored_names[name], member):
                    carried.plan(key, self._parameters[name], found)
                else:
                    self.notes["fresh optimizer state"].append(name)
        self._carried[member] = carried
        self.transfers += carried.transfers


def _of_kind[Kind: Adapter](adapters: Mapping[str, Adapter], *kinds: type[Kind]) -> dict[str, Kind]:
    return {name: adapter for name, adapter in adapters.items() if isinstance(adapter, kinds)}
