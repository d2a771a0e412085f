"""The tables that a restore cannot read as they lie, since TorchRec's plan has changed.

A managed-collision table in other shards gets its rows by id. A table that has moved between a
fused optimizer and another gets its optimizer state under that one's names.
"""

from collections.abc import Mapping
from itertools import chain

from deltadeck.store.backends.interface import Store
from deltadeck.store.format.nodes import HIDDEN
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore.adapting.carried_state import CarriedState, Parameter
from deltadeck.train.restore.adapting.raw_ids import Rekeyed, rekey
from deltadeck.train.restore.adapting.stored_states import StoredStates
from deltadeck.train.restore.adapting.transfers import StoredTensor, Transfer, run_transfers
from deltadeck.train.restore.matching import LiveForm, Omitted, peek
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.values import read_value
from deltadeck.train.state.adapters import Adapter, ModuleAdapter, OptimizerAdapter
from deltadeck.train.state.training_state import State


class Moves:
    """Making it is collective, and changes nothing."""

    def __init__(
        self,
        store: Store,
        source: Source,
        state: State,
        ranks: Ranks,
        adapters: Mapping[str, Adapter],
    ) -> None:
        self._store, self._source, self._ranks, self._adapters = store, source, ranks, adapters
        self._names = {n: own for n, own in state.parameter_names().items() if n in adapters}
        self._states = StoredStates(store, source, by_shape=False)
        self._rekeyed: dict[str, Rekeyed] = {}
        self._transfers: list[Transfer] = []
        self.carried: dict[str, CarriedState] = {}
        self.regrouped: dict[str, object] = {}
        """The values of the companions that follow ids."""
        self.omitted = Omitted()
        self._moved: set[str] = set()
        if state.torchrec:
            models = {n: own for n, own in state.adapters.items() if isinstance(own, ModuleAdapter)}
            self._live = ranks.each(lambda: peek(models))
            self._moved = ranks.decide(self._find, lambda views: set(chain(*views)))
        if self._moved:
            ranks.each(self._plan)

    def run(self, scanner: DirtyScanner) -> int:
        """Read the moved tables, on all ranks. Returns the bytes that this one has read."""
        if not self._moved:
            return 0
        size = run_transfers(self._store, self._ranks, scanner, self._transfers)
        for rekeyed in self._rekeyed.values():
            rekeyed.write(self._live)
        return size

    def _find(self) -> list[str]:
        source, live, moved = self._source, self._live, []
        for member, adapter in self._adapters.items():
            for own in adapter.id_maps():
                if (table := f"{member}.{own.table}") in source.tables:
                    stored, form = (
                        source.describe(table),
                        LiveForm.of(live.tensors[table][0], table),
                    )
                    boxes = {piece.box for piece in live.pieces[table]}
                    if form == (stored.dtype, stored.shape) and not boxes <= set(stored.boxes):
                        moved.append(table)
        for member, names in self._names.items():
            adapter = self._adapters[member]
            assert isinstance(adapter, OptimizerAdapter)
            trainers = adapter.trainers()
            for key, table in names.items():
                if isinstance(key, str) and key in trainers and table in source.tables:
                    found = self._states.find([table], member)
                    if found and found.fused != (trainers[key].optimizer is None):
                        moved.append(table)
        return moved

    def _plan(self) -> None:
        store, source, live = self._store, self._source, self._live
        for member, adapter in self._adapters.items():
            for own in adapter.id_maps():
                if (table := f"{member}.{own.table}") in self._moved:
                    plan = self._rekeyed[table] = rekey(store, source, live, member, own, str)
                    stored = StoredTensor(source, table)
                    self._transfers.append(Transfer(stored, live.pieces[table], plan.old_rows))
                    for name in (table, *plan.tensors):
                        self.omitted.tensors[name] = live.tensors[name][0]
        for member, adapter in self._adapters.items():
            if self._rekeyed and HIDDEN in member and source.has(member):
                value = adapter.regroup(lambda member=member: self._of_ranks(member))  # type: ignore[misc]
                if value is not None:
                    self.regrouped[member] = value
        for table in sorted(self._moved):
            if found := self._states.find([table], ""):
                self.omitted.entries.add((found.optimizer, found.key))
        for member in self._names:
            self._plan_optimizer(member)

    def _plan_optimizer(self, member: str) -> None:
        source, adapter = self._source, self._adapters[member]
        assert isinstance(adapter, OptimizerAdapter)
        carried = CarriedState(self._store, source, self._states, member, adapter)
        for key, table in self._names[member].items():
            if table in self._moved and (found := self._states.find([table], member)):
                form = LiveForm.of(self._live.tensors[table][0], table)
                old_rows = self._rekeyed[table].old_rows if table in self._rekeyed else None
                stored = StoredTensor(source, table)
                carried.plan(key, Parameter(table, form, stored, old_rows), found)
                self.omitted.entries.add((member, key))
                self.carried[member] = carried
        self._transfers += carried.transfers

    def _of_ranks(self, member: str) -> list[object]:
        store, source = self._store, self._source
        return [
            read_value(store, source, source.tree_of(r, member), r) for r in range(source.ranks)
        ]
