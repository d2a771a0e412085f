"""Finds a parameter's optimizer state in a checkpoint, whichever optimizer kept it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from deltadeck.errors import StateError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import HIDDEN, Node, Table
from deltadeck.train.restore import advice
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.values import child, entries, read_value
from deltadeck.train.state.parameter_names import FUSED, PARAMETERS, Names, names_of_keys
from deltadeck.verify.tables import content_of


class StoredState(NamedTuple):
    """One parameter's entry in a stored optimizer's state."""

    optimizer: str
    key: int | str
    values: dict[str | int, Node]

    @property
    def fused(self) -> bool:
        return is_fused(self.values)


def is_fused(entry: object) -> bool:
    """Whether an entry is a fused optimizer's, which names its tensors "<table>.momentum1"."""
    return isinstance(entry, dict) and any(str(name).endswith(".momentum1") for name in entry)


class StoredStates:
    def __init__(self, store: Store, source: Source, by_shape: bool = True) -> None:
        """Without `by_shape`, state is found only where the checkpoint names its parameter."""
        self._store, self._source, self._by_shape = store, source, by_shape
        self._by_parameter: dict[str, dict[str, StoredState]] = {}

    @cached_property
    def optimizers(self) -> list[str]:
        """The names of the checkpoint's optimizers."""
        source = self._source
        members = list(filter(nodes.is_users, source.names()))
        fused = [name + FUSED for name in members if source.has(name + FUSED)]
        return [name for name in members if _is_optimizer(source.tree_of(0, name))] + fused

    @cached_property
    def tensors(self) -> list[str]:
        """The names of the checkpoint's tables, but for those of optimizers and companions."""
        states = tuple(name + "." for name in self.optimizers)
        companions = tuple(name + "." for name in self._source.names() if not nodes.is_users(name))
        return [
            name
            for name in self._source.tables.names()
            if not name.startswith(states + companions) and not nodes.is_packed(name)
        ]

    def find(self, names: Sequence[str], optimizer: str) -> StoredState | None:
        """The state of the parameter with any of these names, from this optimizer if it has any."""
        for member in sorted(self.optimizers, key=lambda member: member != optimizer):
            if member not in self._by_parameter:
                self._by_parameter[member] = self._read(member, optimizer)
            for name in names:
                if found := self._by_parameter[member].get(name):
                    return found
        return None

    def steps(self, state: StoredState) -> int:
        """How many steps had updated this state."""
        if state.fused:
            options = self._source.tree(state.optimizer + HIDDEN + "options")
            node = child(child(child(child(options, "groups"), state.key), "kernel"), "iter")
            node = node or self._source.step  # A kernel counts only if its optimizer needs that.
        else:
            node = state.values.get("step")
        return int(read_value(self._store, self._source, node) or 0)

    def _read(self, member: str, asker: str) -> dict[str, StoredState]:
        source = self._source
        states = {
            key: StoredState(member, key, values)
            for key, node in entries(child(source.tree(member), "state")).items()
            if (values := entries(node))
        }
        names: Names
        if source.has(member + PARAMETERS):
            names = read_value(self._store, source, source.tree(member + PARAMETERS))
        elif all(isinstance(key, str) for key in states):
            names = names_of_keys(map(str, states), self.tensors)
        else:
            names = self._names_by_shape(states, asker) if self._by_shape else {}
        return {names[key]: state for key, state in states.items() if key in names}

    def _names_by_shape(self, states: dict[int | str, StoredState], asker: str) -> Names:
        """Format 1 and imports have no names, but a shape may belong to one parameter only."""
        source = self._source
        by_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in self.tensors:
            table = source.tables.describe(name, source.rank or 0)
            if "float" in table.dtype or "complex" in table.dtype:
                by_shape[tuple(table.shape)].append(name)
        names: Names = {}
        for key, state in states.items():
            tables = [node.name for node in state.values.values() if isinstance(node, Table)]
            shapes = (tuple(source.describe(table).shape) for table in tables)
            found = self._untied(by_shape[max(shapes, key=len, default=())])
            if len(found) != 1 or found[0] in names.values():
                raise StateError(
                    f'step {source.step} does not name the parameters of "{state.optimizer}", and'
                    f" the shape of entry {key} fits {advice.listed(found)}; start with fresh"
                    f' optimizer state, by exclude=["{nodes.owner(asker)}"]'
                )
            names[key] = found[0]
        return names

    def _untied(self, names: list[str]) -> list[str]:
        if len(names) < 2:
            return names
        first: dict[Hashable, str] = {}
        for name in names:
            first.setdefault(content_of(self._source.tables.shards(name, 0)), name)
        return list(first.values())


def _is_optimizer(node: Node) -> bool:
    own = entries(node)
    state = own.get("state")
    return isinstance(state, nodes.Dict) and ("param_groups" in own or state.kind == "Scattered")
