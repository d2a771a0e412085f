"""Writes a checkpoint that `torch.distributed.checkpoint.load` opens.

`dcp.save` wants every tensor in memory. Here each range goes out as one of its tensor's chunks.
"""

from pathlib import Path
from typing import IO, Any, cast

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from deltadeck.convert import dcp_keys
from deltadeck.convert.exporting import Selection
from deltadeck.convert.output import writing
from deltadeck.convert.slices import slices_of
from deltadeck.convert.stream import exported_ranges
from deltadeck.convert.values import values_of
from deltadeck.errors import StateError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.records import Shard
from deltadeck.train.state import tree

_DATA = "__0_0.distcp"


def write(store: Store, selection: Selection, path: Path) -> None:
    items, paths, streamed = _flatten(store, selection)
    described: dict[str, Any] = {}
    results = []
    path.mkdir()
    with writing(path / _DATA) as file:

        def save(key: str, value: object, offsets: tuple[int, ...] | None = None) -> None:
            start = file.tell()
            torch.save(value, cast(IO[bytes], file))
            place = _StorageInfo(_DATA, start, file.tell() - start)
            results.append(WriteResult(dcp.MetadataIndex(key, offsets), place.length, place))
            if offsets is not None and isinstance(value, torch.Tensor):
                chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), value.shape)
                described[key].chunks.append(chunk)

        for key, item in items.items():
            if key in streamed:
                properties = dcp.TensorProperties(item.dtype)
                described[key] = dcp.TensorStorageMetadata(properties, item.shape, [])
                if not item.numel():
                    save(key, torch.empty_like(item, device="cpu"), (0,) * item.dim())
            else:
                described[key] = dcp.BytesStorageMetadata()
                save(key, item)
        for key, box, matrix in exported_ranges(store, streamed):
            for offsets, tensor in slices_of(matrix, box, items[key].shape, items[key].dtype):
                save(key, tensor, offsets)
    FileSystemWriter(path).finish(dcp.Metadata(described, planner_data=paths), [results])


def _flatten(
    store: Store, selection: Selection
) -> tuple[dict[str, Any], dict[str, Any], dict[str, list[Shard]]]:
    """Return the items under DCP's keys, their paths, and the shards of those left to stream."""
    values, entries = values_of(store, selection), dict[str, Any]()
    for name, value in values.state.items():
        if note := selection.trees.get(name + dcp_keys.NOTE):
            entries |= dcp_keys.as_saved(name, value, tree.unflatten(note, lambda table: None))
        else:
            entries[name] = value
    try:
        items, paths = flatten_state_dict(entries)
    except ValueError as error:
        raise StateError(f"DCP cannot hold this state ({error}); use another --format") from error
    return (
        items,
        paths,
        {k: values.shards[id(v)] for k, v in items.items() if id(v) in values.shards},
    )
