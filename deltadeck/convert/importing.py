"""`deltadeck import`: writes another format's checkpoint as a store's first."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deltadeck.convert.foreign import Foreign, Part
from deltadeck.convert.opening import name_state, open_foreign, reading
from deltadeck.convert.slices import slices_of
from deltadeck.convert.stream import Summary, visible
from deltadeck.errors import ConfigError, StateError
from deltadeck.fingerprint.cpu import CpuEngine
from deltadeck.fingerprint.hash import MASK
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.backends.probe import probe
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import with_catalog
from deltadeck.store.format import keys, layers, nodes, records
from deltadeck.store.format.geometry import Cut, whole_box
from deltadeck.store.format.records import Commit, RankState, Shard
from deltadeck.store.io.packer import Packer
from deltadeck.store.io.windows import WINDOW_BYTES
from deltadeck.train.state import tree
from deltadeck.train.state.pieces import dtype_name

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def import_checkpoint(path: Path, store: Store, step: int | None, name: str | None) -> Summary:
    with reading(path):
        foreign = open_foreign(path)
        state = name_state(foreign, name)
        trees, tensors = _take_apart(state, foreign)
    step = foreign.step if step is None else step
    probe(store)
    _require_empty(store)
    claim = timeline.claim(store, None, ranks=1)
    point = claim.first
    _require_empty(store)  # A trainer may have committed just before the claim shut it out.
    packer = Packer(store, (keys.part(point, 0, number) for number in itertools.count()))
    size = sum(tensor.nbytes for tensor in tensors.values())
    with reading(path), byte_progress("importing", size) as advance:
        shards = _write(tensors, foreign, packer, advance)
    packer.flush()
    written = sum(layers.stored_size(shard.box, shard.chunks) for shard in shards)
    commit = Commit(step, time.time(), True, written, RankState(trees, shards))
    timeline.commit(store, point, 0, records.encode(keys.commit(point, 0), commit), claim.stamp)
    return Summary(step, visible(state), len(tensors), size)


def _require_empty(store: Store) -> None:
    if with_catalog(store, lambda catalog: catalog.head):
        raise ConfigError(f"{store.uri} holds checkpoints; import into a new store")


def _take_apart(
    state: Mapping[str, Any], foreign: Foreign
) -> tuple[bytes, dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def add(tensor: torch.Tensor, path: nodes.Path) -> nodes.Table:
        name = nodes.table_name(path, tensors)
        dtype_name(tensor, name)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise StateError(f"{name} is a {type(tensor).__name__}; save it whole, or with DCP")
        if sum(math.prod(part.sizes) for part in foreign.parts(tensor)) != tensor.numel():
            raise ValueError(f"it does not hold all the data of {name}")
        tensors[name] = tensor
        return nodes.Table(name, sharded=id(tensor) in foreign.sharded)

    return nodes.encode({k: tree.flatten(v, (k,), add) for k, v in state.items()}), tensors


def _write(
    tensors: Mapping[str, torch.Tensor],
    foreign: Foreign,
    packer: Packer,
    advance: Callable[[int], None],
) -> list[Shard]:
    engine, memory, shards = CpuEngine(), np.empty(WINDOW_BYTES, np.uint8), []
    for name, tensor in tensors.items():
        shape, parts = tuple(tensor.shape), foreign.parts(tensor)
        whole, digest, chunks = whole_box(shape, tensor.dtype.itemsize), 0, []
        for box in map(whole.range, range(whole.ranges)):
            matrix = memory[: box.size].reshape(box.rows, box.width)
            for offsets, target in slices_of(matrix, box, shape, tensor.dtype):
                if sum(_copy(part, offsets, target) for part in parts) != target.numel():
                    raise ValueError(f"the chunks of {name} overlap or leave gaps")
            digest += engine.digest(matrix, box)
            for start in range(0, box.rows, box.block_rows):
                rows, row = matrix[start : start + box.block_rows], box.row + start
                chunks.append(packer.add(Cut(row, row + len(rows), len(rows), False), rows))
            advance(box.size)
        shards.append(Shard(name, dtype_name(tensor, name), shape, whole, digest & MASK, chunks))
    return shards


def _copy(part: Part, offsets: tuple[int, ...], target: torch.Tensor) -> int:
    """Copy what a part has of the slice at `offsets`, and return the number of items."""
    theirs, ours = [], []
    for start, size, corner, length in zip(*part[:2], offsets, target.shape, strict=True):
        low, high = max(start, corner), min(start + size, corner + length)
        if low >= high:
            return 0
        theirs.append(slice(low - start, high - start))
        ours.append(slice(low - corner, high - corner))
    source = part.open()
    if (source.dtype, tuple(source.shape)) != (target.dtype, part.sizes):
        raise ValueError("a chunk is not of the type and shape that its metadata gives")
    source = source[tuple(theirs)].resolve_conj().resolve_neg()
    bits = _INTEGERS.get(target.dtype.itemsize, target.dtype)  # torch cannot copy every dtype.
    target[tuple(ours)].view(bits).copy_(source.view(bits))
    return source.numel()
