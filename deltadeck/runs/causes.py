"""Why a large table changes almost whole between checkpoints, and what would stop that.

It reads only what a checkpoint stores, so the trainer's warning and `inspect` say the same.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import DTYPES
from deltadeck.store.format.nodes import HIDDEN, Dict, Node, TaggedValue
from deltadeck.store.format.records import Shard

LARGE_BYTES = 4 << 20
WHOLE_SHARE = 0.8
_ROWS_PER_COLUMN = 8
"""A tensor that is less tall than this is a dense layer, which is expected to change whole."""
_PARAMETERS, _RUN = HIDDEN + "parameters", HIDDEN + "run"
_SPARSE = "train it with Adagrad, or with sparse=True and SparseAdam"


class OptimizerState(NamedTuple):
    """What a table of an optimizer's state is."""

    optimizer: str
    parameter: str
    role: str
    """Its name in that parameter's state, such as `exp_avg`."""

    def __str__(self) -> str:
        return f"{self.optimizer}.state[{self.parameter}].{self.role}"


class Optimizers:
    """What a state's trees say of its optimizers. Format 1 and imports name no parameters."""

    def __init__(self, states: Iterable[Mapping[str, Node]]) -> None:
        """`states` has the trees of each rank."""
        self.state: dict[str, OptimizerState] = {}
        """By the names of their tables."""
        self.options: dict[str, dict[Any, Any]] = {}
        """For each parameter, the options of its group."""
        self.named = False
        for trees in states:
            for name, tree in trees.items():
                if name.endswith(_PARAMETERS):
                    self._add(name.removesuffix(_PARAMETERS), _mapping(tree), trees)
            self.named |= _RUN in trees

    def _add(self, name: str, parameters: dict[Any, Any], trees: Mapping[str, Node]) -> None:
        parameters = {key: table for key, table in parameters.items() if isinstance(table, str)}
        tree = _mapping(trees.get(name))
        for key, entry in _mapping(tree.get("state")).items():
            for table, path in nodes.tables_in(entry, ()) if key in parameters else ():
                role = nodes.dotted(path).rpartition(".")[2]
                self.state[table.name] = OptimizerState(name, parameters[key], role)
        # A KeyedOptimizer's state dict has no groups, but the run remembers their options.
        groups = _mapping(_mapping(_mapping(trees.get(_RUN)).get("options")).get(name))
        options = {key: _mapping(group) for key, group in groups.items()}
        for group in map(_mapping, _sequence(tree.get("param_groups"))):
            options.update({k: group for k in _sequence(group.get("params")) if _is_key(k)})
        self.options.update({table: options.get(key, {}) for key, table in parameters.items()})


def changes_whole(written: int, size: int) -> bool:
    return size > 0 and written >= WHOLE_SHARE * size


def is_large_table(shard: Shard) -> bool:
    shape = shard.shape
    large = math.prod(shape) * DTYPES[shard.dtype].size >= LARGE_BYTES
    tall = bool(shape) and shape[0] >= _ROWS_PER_COLUMN * math.prod(shape[1:])
    return large and tall and not nodes.is_packed(shard.name)


def explain(tables: Iterable[str], shards: Sequence[Shard], optimizers: Optimizers) -> list[str]:
    """A sentence for each cause, for large tables that change almost whole, the largest first."""
    whole = dict.fromkeys(tables)
    ties = {s.copy_of[1]: s.name for s in shards if s.copy_of and s.copy_of[1] != s.name}
    by_cause: dict[str, list[str]] = {}
    for table in whole:
        state = optimizers.state.get(table)
        if state is None:
            cause = _of_weights(table, ties.get(table), optimizers)
            by_cause.setdefault(cause, []).append(table)
        elif state.parameter not in whole:
            cause = f"its optimizer decays that state for every row at every step; {_SPARSE}"
            by_cause.setdefault(cause, []).append(str(state))
    return [f"almost all of {_some(names)} changes: {cause}" for cause, names in by_cause.items()]


def _of_weights(table: str, tied: str | None, optimizers: Optimizers) -> str:
    options = optimizers.options.get(table, optimizers.options.get(tied or ""))
    causes = _in_options(options or {})
    if tied:
        cause = f"it is tied to {tied}, and an output layer has a gradient for every row"
        causes.append((cause, "score sampled rows only"))
    if causes:
        return "; ".join(", and ".join(side) for side in zip(*causes, strict=True))
    if options is None and optimizers.named:
        return (
            "no optimizer in the state trains it, so other code writes every row, as a moving"
            " average does; write fewer rows, or leave it out of the state if it can be recomputed"
        )
    if options is None:
        return f"the usual causes are weight decay, momentum and L2 in the loss; {_SPARSE}"
    return (
        "its optimizer moves only rows that have a gradient, so look for L2 in the loss, and"
        " penalize only the rows that were looked up. If most rows are looked up between two"
        " checkpoints, nothing is amiss"
    )


def _in_options(options: Mapping[Any, Any]) -> list[tuple[str, str]]:
    """The options that move rows with no gradient, each with the change that ends that."""
    causes = []
    for option in ("weight_decay", "lambd"):
        if _is_positive(value := options.get(option)):
            cause = f"{option}={value:g} moves every row at every step"
            causes.append((cause, f"give it a parameter group with {option}=0"))
    if _is_positive(value := options.get("momentum")):
        causes.append((f"momentum={value:g} keeps moving every row ever looked up", _SPARSE))
    elif "betas" in options and "weight_decay" in options:  # SparseAdam has only the first.
        causes.append(("dense Adam's moments keep moving every row ever looked up", _SPARSE))
    return causes


def _some(names: list[str]) -> str:
    if len(names) > 3:
        return f"{', '.join(names[:2])} and {len(names) - 2} more tables"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _is_key(node: Node) -> bool:
    return isinstance(node, int | str)


def _mapping(node: Node) -> dict[Any, Any]:
    pairs = zip(node.keys, node.values, strict=False) if isinstance(node, Dict) else ()
    return {key: value for key, value in pairs if _is_key(key)}


def _sequence(node: Node) -> list[Node]:
    return node.parts if isinstance(node, TaggedValue) and node.kind == "list" else []
