"""Opens safetensors: one file, or the several that a large model is split into."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from deltadeck.convert import safetensors as layout
from deltadeck.convert.foreign import Foreign, Slice, map_file, tensor_on
from deltadeck.convert.trees import one_tree, plain_tables
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Table
from deltadeck.train.state import tree
from deltadeck.train.state.pieces import TORCH_DTYPES

_DTYPES = {code: TORCH_DTYPES[name] for name, code in layout.CODES.items()}


def read(paths: Sequence[Path]) -> Foreign:
    foreign = Foreign({})
    metadata: dict[str, str] = {}
    for path in paths:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(layout.LENGTH_BYTES), "little")
            if length > layout.MAX_HEADER_BYTES:
                raise ValueError(f"the header of {path.name} is impossibly long")
            header = msgspec.json.decode(file.read(length), type=dict[str, Any])
        metadata = header.pop(layout.METADATA, None) or {}
        for name, entry in msgspec.convert(header, dict[str, layout.Entry]).items():
            if name in foreign.value:
                raise ValueError(f"several of its files hold {name}; give one file")
            if entry.dtype not in _DTYPES:
                raise ValueError(f"{name} is of {entry.dtype}, which cannot be stored")
            whole = _slice(path, layout.LENGTH_BYTES + length, name, entry)
            foreign.value[name] = foreign.stand_in(_DTYPES[entry.dtype], entry.shape, [whole])
    if len(paths) == 1 and layout.TREES in metadata:
        _rebuild(foreign, metadata)
    return foreign


def _slice(path: Path, base: int, name: str, entry: layout.Entry) -> Slice:
    (start, stop), dtype = entry.data_offsets, _DTYPES[entry.dtype]
    if stop - start != math.prod(entry.shape) * dtype.itemsize or base + stop > path.stat().st_size:
        raise ValueError(f"{path.name} is cut short or damaged at {name}")
    return Slice(
        (0,) * len(entry.shape),
        entry.shape,
        lambda: tensor_on(map_file(path), base + start, stop - start, dtype).view(entry.shape),
    )


def _rebuild(foreign: Foreign, metadata: dict[str, str]) -> None:
    """Put an export's tensors back among the learning rates and all else in its metadata."""
    encoded = [base64.b64decode(text) for text in metadata[layout.TREES].split(",")]
    trees, tensors = one_tree(encoded), foreign.value
    roots = (node for data in encoded for node in nodes.decode(data).values())
    named = {table.name for node in roots for table, _ in nodes.tables_in(node, ())}
    for name in sorted(named ^ tensors.keys()):
        raise ValueError(
            f"{name} is in only one of its tensors and its metadata; save it without the metadata"
        )

    def supply(table: Table) -> torch.Tensor:
        tensor: torch.Tensor = tensors[table.name]
        if table.name not in plain:  # Sparse tensors and arrays are made from real data.
            empty = torch.empty_like(tensor, device="cpu")
            return empty.copy_(foreign.slices(tensor)[0].open()) if tensor.numel() else empty
        if table.sharded:
            foreign.sharded.add(id(tensor))
        return tensor

    plain = plain_tables(trees)
    foreign.value = {name: tree.unflatten(node, supply) for name, node in trees.items()}
    foreign.named, foreign.step = True, int(metadata[layout.STEP])
