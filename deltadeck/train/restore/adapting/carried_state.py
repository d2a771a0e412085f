"""Carries a parameter's stored optimizer state over to today's optimizer and today's rows."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import optim

from deltadeck.errors import StateError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Node, Table
from deltadeck.train.restore import advice
from deltadeck.train.restore.adapting.stored_states import StoredState, StoredStates, is_fused
from deltadeck.train.restore.adapting.transfers import Numbers, RowMap, StoredTensor, Transfer
from deltadeck.train.restore.matching import LiveForm
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.values import read_value
from deltadeck.train.state.adapters import OptimizerAdapter
from deltadeck.train.state.pieces import TORCH_DTYPES, is_sharded, new_memory, pieces_of

_FUSED_NAMES = {"sum": "momentum1", "exp_avg": "momentum1", "exp_avg_sq": "momentum2"}
_MADE_AT_FIRST_STEP: dict[type, set[str]] = {
    **{kind: {"exp_avg", "exp_avg_sq"} for kind in (optim.Adam, optim.SparseAdam, optim.RAdam)},
    optim.Adadelta: {"square_avg", "acc_delta"},
    optim.Adamax: {"exp_avg", "exp_inf"},
    optim.ASGD: {"ax", "eta", "mu"},
    optim.NAdam: {"exp_avg", "exp_avg_sq", "mu_product"},
    optim.RMSprop: {"square_avg"},
    optim.Rprop: {"prev", "step_size"},
    optim.SGD: set(),
}
_MADE_FOR_OPTION = {
    "amsgrad": "max_exp_avg_sq",
    "centered": "grad_avg",
    "momentum": "momentum_buffer",
}


class Parameter(NamedTuple):
    """One of today's parameters, and the stored tensor that it comes from."""

    name: str
    form: LiveForm
    stored: StoredTensor
    old_rows: RowMap | None

    @property
    def rearranged(self) -> bool:
        return self.old_rows is not None or self.form.shape != self.stored.shape


class CarriedState:
    """The new entries of one live optimizer. Plan them, run `transfers`, and then `merge_into`."""

    def __init__(
        self, store: Store, source: Source, states: StoredStates, name: str, own: OptimizerAdapter
    ) -> None:
        self._store, self._source, self._states = store, source, states
        self._name, self._adapter = name, own
        self.live: dict[Any, Any] = own.peek()["state"]
        self._trainers = own.trainers()
        self._entries: dict[int | str, dict[Any, Any]] = {}
        self._steps: dict[int | str, int] = {}
        self.transfers: list[Transfer] = []

    def keeps_state(self, key: int | str) -> bool:
        return self._wanted(key) != set()

    def is_fused(self, key: int | str) -> bool:
        return self._trainers[key].optimizer is None

    def plan(self, key: int | str, parameter: Parameter, state: StoredState) -> None:
        live = self.live.get(key) or {}
        entry = self._entries[key] = dict(live)
        for name, node in self._translate(key, parameter, state).items():
            if isinstance(node, Table):
                entry[name] = self._plan_tensor(key, name, node, parameter, live.get(name))
            else:
                entry[name] = self._read_whole(node, parameter)
        if self.is_fused(key):
            self._steps[key] = self._states.steps(state)
        elif state.fused:
            sparse = isinstance(self._trainers[key].optimizer, optim.SparseAdam)
            steps = self._states.steps(state)
            entry["step"] = steps if sparse else torch.tensor(float(steps))

    def merge_into(self, value: dict[str, Any]) -> dict[str, Any]:
        """A state dict of this optimizer, with the planned entries."""
        return {**value, "state": {**value["state"], **self._entries}}

    def set_steps(self) -> None:
        self._adapter.set_steps(self._steps)

    def _wanted(self, key: int | str) -> set[str] | None:
        """The names in this parameter's entry, "step" aside. None if they cannot be known yet."""
        optimizer, group, _ = self._trainers[key]
        if optimizer is None or self.live.get(key):
            return set(self.live.get(key, ())) - {"step"}
        for kind, names in _MADE_AT_FIRST_STEP.items():
            if isinstance(optimizer, kind):
                return names | {name for o, name in _MADE_FOR_OPTION.items() if group.get(o)}
        return None

    def _translate(
        self, key: int | str, parameter: Parameter, state: StoredState
    ) -> dict[Any, Node]:
        """The stored values under today's names. A fused optimizer has other names for the same."""
        wanted, stored = self._wanted(key), set(state.values) - {"step"}
        if not (state.fused or is_fused(self.live.get(key))):
            if wanted is None or wanted == stored:
                return state.values
        elif wanted:
            ours = {_fused_name(name): name for name in wanted}
            theirs = {_fused_name(name): state.values[name] for name in stored}
            if ours.keys() == theirs.keys() and len(ours) == len(wanted):
                return {name: theirs[kind] for kind, name in ours.items()}
        kept, needed = (advice.listed(sorted(map(str, own))) for own in (stored, wanted or ()))
        raise self._refusal(
            f"{parameter.name} was trained by another optimizer, which keeps {kept}, where"
            f" today's keeps {needed}"
        )

    def _plan_tensor(
        self, key: int | str, name: str, table: Table, parameter: Parameter, live: Any
    ) -> torch.Tensor:
        stored, label = StoredTensor(self._source, table.name), f"{self._name}.state.{key}.{name}"
        shape, old_rows = self._layout(stored, parameter)
        cast = stored.dtype == parameter.stored.dtype and stored.shape
        dtype, fresh = parameter.form.dtype if cast else stored.dtype, None
        form = LiveForm.of(live, label) if isinstance(live, torch.Tensor) else None
        if form and _as_matrix(form.shape) == _as_matrix(shape):
            if form.dtype not in (dtype, stored.dtype):
                raise self._refusal(advice.difference(label, form, stored, self._source.step))
        elif form:
            expected = LiveForm(stored.dtype, shape)
            difference = advice.difference(label, form, expected, self._source.step)
            raise self._refusal(f"{difference}; {self._adapter.remedy}")
        else:
            _, group, model = self._trainers[key]
            live, fresh = self._new_tensor(model, LiveForm(dtype, shape), table), 0.0
            if name == "step_size":  # Of the stock optimizers, only Rprop does not start at 0.
                fresh = float(group["lr"])
        self.transfers.append(Transfer(stored, pieces_of(live, label), old_rows, fresh))
        return live  # type: ignore[no-any-return]

    def _layout(
        self, stored: StoredTensor, parameter: Parameter
    ) -> tuple[tuple[int, ...], RowMap | None]:
        """Today's shape for a tensor of a parameter's state, and where its rows come from."""
        shape, before = stored.shape, parameter.stored.shape
        if not parameter.rearranged or not shape:
            return shape, None
        rows, old = parameter.form.shape[0], before[0]
        if shape[0] == old and (shape == before or math.prod(shape[1:]) == 1):
            return (rows, *shape[1:]), parameter.old_rows
        if shape[0] == 1:  # It is shared by all rows, as Adafactor's variance of each column is.
            return shape, None
        if len(shape) == 1 and old and shape[0] % old == 0 and stored.name.endswith(".momentum1"):
            return (shape[0] // old * rows,), _for_each_column_shard(parameter, rows, old)
        raise self._refusal(f"{stored.name} does not hold one row for each of {parameter.name}")

    def _new_tensor(self, model: torch.Tensor, form: LiveForm, table: Table) -> torch.Tensor:
        dtype = TORCH_DTYPES[form.dtype]
        if form.shape == tuple(model.size()):
            return new_memory(torch.empty_like(model, dtype=dtype))
        if table.sharded and is_sharded(model):
            raise self._refusal(f"{table.name} is sharded, and today's optimizer has not made it")
        device = model.device if form.shape or table.on_gpu else "cpu"
        return torch.empty(form.shape, dtype=dtype, device=device)

    def _read_whole(self, node: Node, parameter: Parameter) -> Any:
        value = read_value(self._store, self._source, node)
        if not (parameter.rearranged and any(nodes.tables_in(node, ()))):
            return value
        if not (isinstance(value, torch.Tensor) and value.is_sparse):
            raise self._refusal(f"the state of {parameter.name} is not kept row by row")
        # Momentum of sparse gradients. New rows are taken from an empty one, added at the end.
        old, *rest = value.shape
        padded = torch.sparse_coo_tensor(
            value._indices(), value._values(), (old + 1, *rest), check_invariants=True
        )
        rows = _old_rows(parameter)(np.arange(parameter.form.shape[0]))
        return padded.index_select(0, torch.from_numpy(np.where(rows < 0, old, rows)))

    def _refusal(self, reason: str) -> StateError:
        return StateError(f'{reason}; exclude "{self._name}" to start with fresh optimizer state')


def _fused_name(name: object) -> str:
    last = str(name).rpartition(".")[2]
    return _FUSED_NAMES.get(last, last)


def _as_matrix(shape: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    return shape[:1], math.prod(shape[1:])


def _old_rows(parameter: Parameter) -> RowMap:
    old = parameter.stored.shape[0]
    return parameter.old_rows or (lambda rows: np.where(rows < old, rows, -1))


def _for_each_column_shard(parameter: Parameter, rows: int, old: int) -> RowMap:
    """Rowwise state of a column-wise table has every row once for each shard, end to end."""

    def old_rows(numbers: Numbers) -> Numbers:
        shard, row = np.divmod(numbers, rows)
        before = _old_rows(parameter)(row)
        return np.where(before < 0, -1, shard * old + before)

    return old_rows
