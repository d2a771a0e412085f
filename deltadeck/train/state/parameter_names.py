"""Names the parameter of each entry in an optimizer's state, which torch only numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from deltadeck.store.format.nodes import HIDDEN
from deltadeck.train.state.adapters import Adapter, ModuleAdapter, OptimizerAdapter, TensorAdapter
from deltadeck.train.state.tree import Scattered

FUSED = HIDDEN + "fused"
"""Ends the name of a model's companion that holds the fused optimizers which the state lacks."""
PARAMETERS = HIDDEN + "parameters"
"""Ends the name of the companion that holds an optimizer's `Names`."""

Names = dict[int | str, str]
"""Maps a key of an optimizer's state to the table that is its parameter."""

_WRAPPERS = re.compile(r"_(checkpoint|fsdp)_wrapped_module\.")
"""These are in the names of parameters, but not in those of a state dict."""


class ParameterNames:
    """Looks names up again only when an optimizer's parameters have changed."""

    def __init__(self, adapters: Mapping[str, Adapter]) -> None:
        self._adapters = adapters
        self._known: dict[str, tuple[list[int], Names]] = {}

    def of(self, member: str, optimizer: OptimizerAdapter) -> Names:
        """A parameter that no module or tensor of the state holds is left out."""
        groups = optimizer.target.param_groups
        identity = [id(parameter) for group in groups for parameter in group["params"]]
        if member not in self._known or self._known[member][0] != identity:
            self._known[member] = identity, self._find(optimizer)
        return self._known[member][1]

    def _find(self, optimizer: OptimizerAdapter) -> Names:
        by_identity: dict[int, str] = {}
        for member, adapter in self._adapters.items():
            if isinstance(adapter, TensorAdapter):
                by_identity.setdefault(id(adapter.target), member)
            elif isinstance(adapter, ModuleAdapter):
                for name, parameter in adapter.target.named_parameters():
                    by_identity.setdefault(id(parameter), _WRAPPERS.sub("", f"{member}.{name}"))
        parameters = optimizer.parameters()
        names = {key: by_identity[id(p)] for key, p in parameters.items() if id(p) in by_identity}
        keyed = [key for key in parameters if isinstance(key, str)]
        if not keyed:
            return names
        # A fused optimizer's parameters are its own objects, but it keys them by their paths.
        unnamed = [key for key in keyed if key not in names]
        return Scattered(sorted((names | names_of_keys(unnamed, by_identity.values())).items()))


def names_of_keys(keys: Iterable[str], tables: Iterable[str]) -> Names:
    """The table that each key of a KeyedOptimizer names, where only one fits."""
    by_path: dict[str, list[str]] = defaultdict(list)
    for table in tables:
        by_path[table.partition(".")[2]].append(table)
    names: Names = {}
    for key in keys:
        found = by_path.get(key) or [
            table
            for path, own in by_path.items()
            if path.endswith("." + key) or key.endswith("." + path)
            for table in own
        ]
        if len(found) == 1:
            names[key] = found[0]
    return names
