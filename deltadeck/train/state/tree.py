"""From a state dict to a tree of plain data that can run no code, and back.

A value of a type that is not listed here is refused, since it could not come back as it was.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from deltadeck.errors import Damaged, StateError
from deltadeck.store.format.geometry import DTYPES
from deltadeck.store.format.nodes import Blob, Dict, Node, Path, Table, TaggedValue, dotted
from deltadeck.train.state import composite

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
_SEQUENCES = (list, tuple, set, frozenset, torch.Size)
_PARTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    int: lambda value: (hex(value),),
    complex: lambda value: (value.real, value.imag),
    bytearray: lambda value: (bytes(value),),
    range: lambda value: (value.start, value.stop, value.step),
    deque: lambda value: (list(value), value.maxlen),
    timedelta: lambda value: (value.days, value.seconds, value.microseconds),
    PosixPath: lambda value: (str(value),),
    torch.dtype: lambda value: (str(value).removeprefix("torch."),),
    torch.device: lambda value: (str(value),),
}


def _dtype(name: str) -> torch.dtype:
    return {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}[f"torch.{name}"]


def _inline_array(dtype: str, shape: list[int] | None, data: bytes) -> Any:
    array = np.frombuffer(data, np.dtype(str(dtype)))  # NumPy makes no objects of bytes.
    return array[0] if shape is None else array.reshape(list.copy(shape)).copy()


_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: (lambda *items, kind=kind: kind(items)) for kind in _SEQUENCES},
    **{kind.__name__: kind for kind in (complex, range, timedelta, PosixPath, torch.device)},
    # `list.copy` takes only a list: a crafted range could ask for any amount of memory.
    "deque": lambda items, limit: deque(list.copy(items), limit),
    "int": lambda text: int(text, 16),
    "bytearray": lambda data: bytearray(memoryview(data)),
    "dtype": _dtype,
    "array": lambda tensor: tensor.cpu().numpy(),
    "inline": _inline_array,
    **composite.MAKERS,
}


def flatten(value: Any, path: Path, table: Callable[[Any, Path], Table]) -> Node:
    """The tree of a value. `table` is given each dense tensor in it."""
    kind = type(value)
    if kind is torch.Tensor and value.layout is torch.strided and not value.is_quantized:
        return table(value, path)
    if name := _DICT_NAMES.get(kind) or (kind is defaultdict and _defaultdict_name(value)):
        # A model may have thousands of entries, so the common ones take no call.
        keys = [k if type(k) is str and k.isascii() else flatten(k, path, table) for k in value]
        items = [
            item if type(item) is int and item in _WORD else flatten(item, (*path, key), table)
            for key, item in value.items()
        ]
        metadata = getattr(value, "_metadata", None) if kind is not dict else None
        if metadata is not None:
            metadata = flatten(metadata, (*path, "_metadata"), table)
        return Dict(name, keys, items, metadata)
    if value is None or kind in (bool, float) or (kind is int and value in _WORD):
        return value  # type: ignore[no-any-return]
    if kind is str:
        return value if value.isascii() else _text(value, path)
    return _flatten_rarer(value, path, table)


def _flatten_rarer(value: Any, path: Path, table: Callable[[Any, Path], Table]) -> Node:
    def made(kind: str, parts: Any, names: Any = None) -> TaggedValue:
        pairs = zip(names or range(len(parts)), parts, strict=True)
        return TaggedValue(kind, [flatten(part, (*path, name), table) for name, part in pairs])

    kind = type(value)
    if isinstance(value, torch.Tensor):
        if split := composite.split(value, dotted(path)):
            return made(split[0], list(split[1].values()), list(split[1]))
        return table(value, path)
    if kind is bytes:
        return Blob(value)
    if kind in _SEQUENCES:
        # Sets are sorted so that equal ones on different ranks give equal trees.
        return made(kind.__name__, sorted(value, key=repr) if kind in (set, frozenset) else value)
    if kind in _PARTS:
        return made(kind.__name__, _PARTS[kind](value))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
        if value.nbytes > _INLINE_BYTES and value.dtype.name in DTYPES and value.dtype.isnative:
            return TaggedValue(
                "array", [table(torch.from_numpy(np.require(value, None, ("C", "W"))), path)]
            )
        shape = list(value.shape) if kind is np.ndarray else None
        if value.dtype.itemsize:
            return made("inline", (value.dtype.str, shape, value.tobytes()))
    raise StateError(
        f"{dotted(path)} is a {kind.__module__}.{kind.__qualname__}, which cannot be stored;"
        " have state_dict() return it as tensors, numbers, strings, lists or dicts"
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


def unflatten(node: Node, table: Callable[[Table], Any]) -> Any:
    """The value of a tree. `table` supplies each tensor."""
    if isinstance(node, Table):
        return table(node)
    if isinstance(node, Blob):
        return node.data
    if not isinstance(node, Dict | TaggedValue):
        return node
    try:
        if isinstance(node, TaggedValue):
            return _MAKERS[node.kind](*(unflatten(part, table) for part in node.parts))
        value = _DICTS[node.kind]()
        for key, item in zip(node.keys, node.values, strict=True):
            value[unflatten(key, table)] = unflatten(item, table)
        if node.metadata is not None:
            value._metadata = unflatten(node.metadata, table)  # type: ignore[attr-defined]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as e:
        raise Damaged(f"the checkpoint holds an impossible {node.kind}: {e}") from e
    return value
