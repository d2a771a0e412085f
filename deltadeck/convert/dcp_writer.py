"""Writes a checkpoint that `torch.distributed.checkpoint.load` opens.

`dcp.save` wants every tensor in memory. Here each range goes out as one of its tensor's chunks.
"""

import os
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from deltadeck.convert.exporting import Selection
from deltadeck.convert.slices import slices_of
from deltadeck.convert.stream import box_of, proved_ranges
from deltadeck.convert.trees import one_tree, plain_tables
from deltadeck.errors import StateError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.nodes import Table
from deltadeck.store.format.records import Shard
from deltadeck.train.state import tree
from deltadeck.train.state.pieces import TORCH_DTYPES

_DATA = "__0_0.distcp"


def write(store: Store, selection: Selection, path: Path) -> None:
    items, paths, streamed = _flatten(store, selection)
    described: dict[str, Any] = {}
    results = []
    path.mkdir()
    with (path / _DATA).open("wb") as file:

        def save(key: str, value: object, offsets: tuple[int, ...] | None = None) -> None:
            start = file.tell()
            torch.save(value, file)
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
        for key, box, matrix in proved_ranges(store, streamed):
            for offsets, tensor in slices_of(matrix, box, items[key].shape, items[key].dtype):
                save(key, tensor, offsets)
        file.flush()
        os.fsync(file.fileno())
    FileSystemWriter(path).finish(dcp.Metadata(described, planner_data=paths), [results])


def _flatten(
    store: Store, selection: Selection
) -> tuple[dict[str, Any], dict[str, Any], dict[str, list[Shard]]]:
    """The items under DCP's keys, their paths, and the shards of those that are left to stream."""
    combined = one_tree(selection.trees)
    trees = {name: combined[name] for name in selection.names}
    plain = plain_tables(trees)
    stand_ins: dict[int, list[Shard]] = {}

    def supply(table: Table) -> torch.Tensor:
        shards = selection.tables[table.name]
        shape, dtype = shards[0].shape, TORCH_DTYPES[shards[0].dtype]
        if table.name in plain:
            stand_ins[id(tensor := torch.empty(shape, dtype=dtype, device="meta"))] = shards
            return tensor
        tensor, whole = torch.empty(shape, dtype=dtype), box_of(shards)
        for _, box, matrix in proved_ranges(store, {table.name: shards}):
            rows = tensor.view(-1).view(torch.uint8).view(whole.rows, whole.width)
            rows[box.row : box.row + box.rows] = torch.from_numpy(matrix)
        return tensor

    values = {name: tree.unflatten(node, supply) for name, node in trees.items()}
    try:
        items, paths = flatten_state_dict(values)
    except ValueError as error:
        raise StateError(f"DCP cannot hold this state ({error}); export safetensors") from error
    return items, paths, {k: stand_ins[id(v)] for k, v in items.items() if id(v) in stand_ins}
