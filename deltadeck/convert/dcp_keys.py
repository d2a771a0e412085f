"""How an import changes the keys of a DCP checkpoint, and how an export changes them back.

A plain optimizer or scheduler cannot load its state as DCP holds it. The code that saved the
checkpoint can load nothing else. So the import leaves a note of what it changed.
"""

from typing import Any, TypedDict

from deltadeck.store.format.nodes import HIDDEN

NOTE = f"{HIDDEN}dcp"
"""Ends the name of the companion that holds a member's `Note`."""


class Note(TypedDict):
    wrapped: bool
    """True if the member is the whole checkpoint, under a name that the import gave it."""
    parameters: dict[str, list[str]]
    """The names of each optimizer's parameters in order, by its key in the checkpoint."""


def int_keys(value: Any) -> Any:
    """DCP turns every key into text, so a scheduler would no longer find its milestones."""
    if isinstance(value, list):
        return [int_keys(item) for item in value]
    if type(value) is not dict:
        return value
    numbered = all(isinstance(k, str) and k.isdecimal() and str(int(k)) == k for k in value)
    return {int(key) if numbered else key: int_keys(item) for key, item in value.items()}


def parameters_of(optimizer: dict[Any, Any]) -> list[Any]:
    """Return the parameters' keys in an optimizer's state dict, or none for any other dict."""
    groups = optimizer.get("param_groups")
    if isinstance(groups, list) and all(isinstance(g, dict) and "params" in g for g in groups):
        return [key for group in groups for key in group["params"]]
    return []


def rekeyed(optimizer: dict[Any, Any], keys: list[Any]) -> dict[Any, Any]:
    """Return an optimizer's state dict with these keys for its parameters, in their order."""
    new = dict(zip(map(str, parameters_of(optimizer)), keys, strict=True))
    state = optimizer.get("state", {})  # DCP drops `{}`.
    groups = optimizer["param_groups"]
    return {
        **optimizer,
        "state": {new.get(str(key), key): item for key, item in state.items()},
        "param_groups": [{**g, "params": [new[str(key)] for key in g["params"]]} for g in groups],
    }


def as_saved(name: str, value: Any, note: Note) -> dict[str, Any]:
    """Return the entries of the DCP checkpoint that a member was imported from."""
    entries = dict(value) if note["wrapped"] else {name: value}
    for key, names in note["parameters"].items():
        entries[key] = rekeyed(entries[key], names)
    return entries
