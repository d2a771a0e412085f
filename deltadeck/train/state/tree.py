"""From a state dict to a tree of plain data that can run no code, and back.

A value of a type that is not known here is refused, since it could not come back as it was.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deltadeck.errors import Damaged, StateError
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import DTYPES
from deltadeck.store.format.nodes import Blob, Dict, Node, Path, Table, TaggedValue, dotted
from deltadeck.train.state import classes, composite, packing, standard_types
from deltadeck.train.state.packing import MANY_ITEMS, AddTable

_INLINE_BYTES = 4096
_WORD = range(-(2**63), 2**63)


class Scattered(dict[Any, Any]):
    """A dict of which each rank has only some entries. It comes back plain, with those of all."""


_FACTORIES = {"int": int, "float": float, "list": list, "dict": dict, "set": set, "none": None}
_DICTS: dict[str, Callable[[], dict[Any, Any]]] = {
    "dict": dict,
    "OrderedDict": OrderedDict,
    "Counter": Counter,
    "Scattered": dict,
    **{name + "-default": (lambda f=f: defaultdict(f)) for name, f in _FACTORIES.items()},
}
_DICT_NAMES: dict[type, str] = {t: t.__name__ for t in (dict, OrderedDict, Counter, Scattered)}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
_SEQUENCE_TYPES = set(_SEQUENCES.values())


def _inline_array(dtype: str, shape: list[int] | None, data: bytes) -> Any:
    array = np.frombuffer(data, np.dtype(str(dtype)))  # NumPy makes no objects of bytes.
    return array[0] if shape is None else array.reshape(list.copy(shape)).copy()


_MAKERS: dict[str, Callable[..., Any]] = {
    **{name: (lambda *items, kind=kind: kind(items)) for name, kind in _SEQUENCES.items()},
    "array": lambda tensor: tensor.cpu().numpy(),
    "inline": _inline_array,
    **standard_types.MAKERS,
    **composite.MAKERS,
}


def flatten(value: Any, path: Path, table: AddTable, pack: bool = False) -> Node:
    """The tree of a value. `table` is given each dense tensor in it.

    With `pack`, large containers of plain data become tables too.
    """
    kind = type(value)
    if kind is torch.Tensor and value.layout is torch.strided and not value.is_quantized:
        return table(value, path)
    if name := _DICT_NAMES.get(kind) or (kind is defaultdict and _defaultdict_name(value)):
        metadata = getattr(value, "_metadata", None) if kind is not dict else None
        packable = pack and len(value) >= MANY_ITEMS and metadata is None and kind is not Scattered
        if packable and (packed := packing.pack_container(value, name, path, table)):
            return packed
        # A model may have thousands of entries, so the common ones take no call.
        keys = [k if type(k) is str and k.isascii() else flatten(k, path, table) for k in value]
        items = [
            v if type(v) is int and v in _WORD else flatten(v, (*path, key), table, pack)
            for key, v in value.items()
        ]
        if metadata is not None:
            metadata = _flatten_metadata(metadata, (*path, "_metadata"), table)
        return Dict(name, keys, items, metadata)
    if value is None or kind in (bool, float) or (kind is int and value in _WORD):
        return value  # type: ignore[no-any-return]
    if kind is str:
        return value if value.isascii() else _text(value, path)
    return _flatten_rarer(value, path, table, pack)


def _flatten_metadata(metadata: Any, path: Path, table: AddTable) -> Node:
    """It has an entry for each submodule, and as a rule these hold nothing but a version."""
    if type(metadata) is OrderedDict and set(map(type, metadata.values())) == {dict}:
        keys = list(metadata)
        versions = [
            entry.get("version") if len(entry) == 1 else None for entry in metadata.values()
        ]
        if set(map(type, versions)) == {int} and set(map(type, keys)) == {str}:
            _text("".join(keys), path)
            entries = {number: flatten({"version": number}, path, table) for number in {*versions}}
            return Dict("OrderedDict", keys, [entries[number] for number in versions])
    return flatten(metadata, path, table)


def _flatten_rarer(value: Any, path: Path, table: AddTable, pack: bool) -> Node:
    def tagged(kind: str, parts: Any, names: Any = None) -> TaggedValue:
        pairs = zip(names or range(len(parts)), parts, strict=True)
        return TaggedValue(kind, [flatten(part, (*path, n), table, pack) for n, part in pairs])

    kind = type(value)
    if kind in _SEQUENCE_TYPES:
        packable = pack and len(value) >= MANY_ITEMS and kind.__name__ in nodes.SEQUENCE_KINDS
        if packable and (packed := packing.pack_container(value, kind.__name__, path, table)):
            return packed
        # Sets are sorted so that equal ones on different ranks give equal trees.
        unordered = isinstance(value, set | frozenset)
        return tagged(kind.__name__, sorted(value, key=repr) if unordered else value)
    if isinstance(value, torch.Tensor):
        if split := composite.split(value, dotted(path)):
            return tagged(split[0], list(split[1].values()), list(split[1]))
        return table(value, path)
    if kind is bytes:
        return Blob(value)
    if kind in standard_types.PARTS:
        return tagged(kind.__name__, standard_types.PARTS[kind](value))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        if value.nbytes > _INLINE_BYTES and value.dtype.name in DTYPES and value.dtype.isnative:
            tensor = torch.from_numpy(np.require(value, None, ("C", "W")))
            return TaggedValue("array", [table(tensor, path)])
        shape = list(value.shape) if kind is np.ndarray else None
        if value.dtype.itemsize:
            return tagged("inline", (value.dtype.str, shape, value.tobytes()))
    if instance := classes.split(value):
        family, class_name, content = instance
        return TaggedValue(family, [*class_name, flatten(content, path, table, pack)])
    raise StateError(
        f"{dotted(path)} is a {kind.__module__}.{kind.__qualname__}, which cannot be stored;"
        " have state_dict() return it as tensors, numbers, strings, lists, dicts or dataclasses"
    )


def _text(value: str, path: Path) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise StateError(f"{dotted(path)!a} is not valid Unicode; store it as bytes") from None
    return value


def _defaultdict_name(value: defaultdict[Any, Any]) -> str | None:
    names = (name for name, f in _FACTORIES.items() if f is value.default_factory)
    return next((name + "-default" for name in names), None)


def unflatten(node: Node, table: Callable[[Table], Any], stand_ins: bool = False) -> Any:
    """The value of a tree. `table` supplies each tensor.

    An enum, named tuple or dataclass whose class this process has not defined is an error. With
    `stand_ins` it comes as its value, a tuple or a dict instead.
    """
    if isinstance(node, Table):
        return table(node)
    if isinstance(node, Blob):
        return node.data
    if not isinstance(node, Dict | TaggedValue):
        return node
    try:
        if isinstance(node, TaggedValue):
            parts = [unflatten(part, table, stand_ins) for part in node.parts]
            return _make(node.kind, parts, stand_ins)
        value = _DICTS[node.kind]()
        for key, item in zip(node.keys, node.values, strict=True):
            value[unflatten(key, table, stand_ins)] = unflatten(item, table, stand_ins)
        if node.metadata is not None:
            value._metadata = unflatten(node.metadata, table, stand_ins)  # type: ignore[attr-defined]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as e:
        raise Damaged(f"the checkpoint holds an impossible {node.kind}: {e}") from e
    return value


def _make(kind: str, parts: list[Any], stand_ins: bool) -> Any:
    if kind in classes.FAMILIES:
        module, qualname, content = parts
        return classes.make(kind, module, qualname, content, stand_ins)
    if kind != "packed":
        return _MAKERS[kind](*parts)
    rows, length, form = parts
    content = nodes.unpack(form, length, rows.cpu().numpy().data.cast("B"))
    if form == "tree":
        return unflatten(content, _no_table, stand_ins)
    if form in nodes.SEQUENCE_KINDS:
        return _SEQUENCES[form](content)
    if form == "dict":
        return content
    value = _DICTS[form]()
    value.update(content)
    return value


def _no_table(table: Table) -> None:
    raise Damaged(f"a packed value refers to the table {table.name}")
