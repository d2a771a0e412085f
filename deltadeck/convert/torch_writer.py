"""Writes a file that `torch.load` opens with `weights_only`.

`torch.save` wants every tensor in memory, so its archive is made here: a pickle that refers to
storages by key, and then one member for each storage.
"""

import codecs
import io
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict, deque
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from deltadeck.convert.exporting import Selection
from deltadeck.convert.output import Output, writing
from deltadeck.convert.stream import exported_ranges
from deltadeck.convert.values import values_of
from deltadeck.log import log
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.geometry import DTYPES
from deltadeck.store.format.nodes import dotted
from deltadeck.store.format.records import Shard

_ALIGNMENT = 64
"""Of each storage in the file, so that `torch.load(mmap=True)` gives aligned tensors."""
_HEADER_BYTES = 30 + 4 + 20
"""A member's header without its name: the fixed part, the head of our padding, and ZIP64's."""
_MOST_INT_BITS = 2032
_AS_THEY_ARE = (
    *(type(None), bool, float, complex, str, bytearray),
    *(torch.Tensor, torch.Size, torch.dtype, torch.device),
)


def write(store: Store, selection: Selection, path: Path) -> None:
    values, changed = values_of(store, selection), list[str]()
    pickler = _Pickler(pickled := io.BytesIO(), values.shards)
    pickler.dump(_loadable(values.state, (), changed))
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        small = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
        for name, data in (small | pickler.held).items():
            with _open_member(archive, file, name) as member:
                member.write(data)
        try:
            for name, box, matrix in exported_ranges(store, pickler.streamed):
                if box.row == 0:
                    member.close()
                    member = _open_member(archive, file, name)
                member.write(matrix.data)
        finally:
            member.close()
    if changed:
        log.warning(
            "torch.load(weights_only=True) refuses the types of %d value(s), so they were written"
            " as the nearest type that it takes: %s",
            len(changed),
            ", ".join(changed[:5]) + ", ..." * (len(changed) > 5),
        )


def _open_member(archive: zipfile.ZipFile, file: Output, name: str) -> IO[bytes]:
    member = zipfile.ZipInfo(f"archive/{name}")
    padding = -(file.tell() + _HEADER_BYTES + len(member.filename)) % _ALIGNMENT
    member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return archive.open(member, "w", force_zip64=True)


class _Storage(NamedTuple):
    key: str
    size: int


class _NoBytes:
    """Pickles as b"", which would otherwise call a function that `weights_only` refuses."""

    def __reduce__(self) -> Any:
        return codecs.encode, ("", "latin1")


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, and notes which members the pickle refers to."""

    def __init__(self, file: IO[bytes], shards: dict[int, list[Shard]]) -> None:
        super().__init__(file, protocol=2)
        self._shards = shards
        self.streamed: dict[str, list[Shard]] = {}
        self.held: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if id(value) not in self._shards:
            return NotImplemented
        storage = _Storage(self._next_key(), value.nbytes)
        if storage.size:
            self.streamed[f"data/{storage.key}"] = self._shards[id(value)]
        else:
            self.held[f"data/{storage.key}"] = b""
        layout = 0, tuple(value.shape), value.stride()
        return torch._utils._rebuild_tensor_v3, (
            storage,
            *layout,
            False,
            OrderedDict(),
            value.dtype,
        )

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Storage):
            return "storage", torch.UntypedStorage, value.key, "cpu", value.size
        if isinstance(value, torch.TypedStorage):
            kind = getattr(torch, value._pickle_storage_type())
            untyped, count = value._untyped_storage, value._size()
        elif isinstance(value, torch.UntypedStorage):
            kind, untyped, count = torch.UntypedStorage, value, value.nbytes()
        else:
            return None
        key = self._next_key()
        self.held[f"data/{key}"] = torch.empty(0, dtype=torch.uint8).set_(untyped).numpy().data
        return "storage", kind, key, "cpu", count

    def _next_key(self) -> str:
        return str(len(self.streamed) + len(self.held))


def _loadable(value: Any, path: tuple[Any, ...], changed: list[str], as_key: bool = False) -> Any:
    """Return the value with only types that `weights_only` takes, and note where it had others."""
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is int and value.bit_length() <= _MOST_INT_BITS):
        return value
    if kind is bytes:
        return value or _NoBytes()
    if kind in (list, tuple, set):
        keys = as_key or kind is set
        return kind(_loadable(item, (*path, n), changed, keys) for n, item in enumerate(value))
    if kind in (dict, OrderedDict, Counter):
        result: Any = kind()
        for key, item in value.items():
            result[_loadable(key, path, changed, True)] = _loadable(item, (*path, key), changed)
        if hasattr(value, "_metadata"):
            result._metadata = _loadable(value._metadata, (*path, "_metadata"), changed)
        return result
    changed.append(f"{dotted(path)} ({kind.__name__})")
    return _loadable(_nearest(value, as_key), path, changed, as_key)


def _nearest(value: Any, as_key: bool) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
    if isinstance(value, np.ndarray | np.generic):
        item = value.tolist()
        return str(item) if isinstance(item, np.generic) else item
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, tuple | frozenset | deque | range):
        sequence = tuple if as_key or isinstance(value, tuple) else list
        return set(value) if isinstance(value, frozenset) and not as_key else sequence(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return hex(value) if type(value) is int else str(value)
