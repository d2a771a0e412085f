"""Opens a folder of `torch.distributed.checkpoint`, whose own reader would run its pickles."""

import pickle
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.filesystem import _StorageInfo

from deltadeck.convert import dcp_keys, torch_reader
from deltadeck.convert.foreign import Foreign, Slice, map_file

METADATA = ".metadata"
_RECORDS: tuple[Any, ...] = (
    *(dcp.Metadata, dcp.MetadataIndex, dcp.StorageMeta, dcp.BytesStorageMetadata),
    *(dcp.TensorStorageMetadata, dcp.ChunkStorageMetadata, dcp.TensorProperties),
    *(dcp._MEM_FORMAT_ENCODING, _StorageInfo, torch.Size, torch.serialization._get_layout),
)
_HARMLESS = {
    **{f"{kind.__module__}.{kind.__name__}": kind for kind in _RECORDS},
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath"), PurePosixPath),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _HARMLESS:
            raise torch_reader.unsafe(f"the checkpoint's {METADATA}", f"{module}.{name}")
        return _HARMLESS[f"{module}.{name}"]


def read(folder: Path) -> Foreign:
    with (folder / METADATA).open("rb") as file:
        metadata = _Unpickler(file).load()
    foreign = Foreign({})
    value: Any
    for key, item in metadata.state_dict_metadata.items():
        if isinstance(item, dcp.TensorStorageMetadata):
            places = [metadata.storage_data[dcp.MetadataIndex(key, c.offsets)] for c in item.chunks]
            slices = [
                Slice(tuple(c.offsets), tuple(c.sizes), partial(_load, _checked(folder, p), p))
                for c, p in zip(item.chunks, places, strict=True)
            ]
            value = foreign.stand_in(item.properties.dtype, tuple(item.size), slices)
            if len({place.relative_path for place in places}) > 1:
                foreign.sharded.add(id(value))
        else:
            place = metadata.storage_data[dcp.MetadataIndex(key)]
            value = _load(_checked(folder, place), place)
        set_element(foreign.value, (metadata.planner_data or {}).get(key, (key,)), value)
    foreign.parameters = {}
    for name, value in foreign.value.items():
        if isinstance(value, dict):
            value = {key: dcp_keys.int_keys(item) for key, item in value.items()}
            # `get_state_dict` names the parameters that an optimizer numbers.
            if keys := dcp_keys.parameters_of(value):
                foreign.parameters[name] = keys
                value = dcp_keys.rekeyed(value, list(range(len(keys))))
            _note_fused_state(value, foreign)
            foreign.value[name] = value
    return foreign


def _checked(folder: Path, place: _StorageInfo) -> Path:
    path = folder / place.relative_path
    if path.parent != folder:
        raise ValueError(f"it names a file outside its folder: {place.relative_path}")
    if place.transform_descriptors:
        raise ValueError("it was saved with extensions, such as compression; save it without")
    if place.offset + place.length > path.stat().st_size:
        raise ValueError(f"{path.name} is cut short")
    return path


def _load(path: Path, place: _StorageInfo) -> Any:
    return torch_reader.load(map_file(path), place.offset, place.length, str(path))


def _note_fused_state(value: dict[Any, Any], foreign: Foreign) -> None:
    """In TorchRec's optimizer a table that lies on one rank is one chunk, which only it lists."""
    if list(value) == ["state"] and isinstance(value["state"], dict):
        for item in value["state"].values():
            foreign.sharded.update(map(id, item.values() if isinstance(item, dict) else ()))
