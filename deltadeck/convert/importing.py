"""`deltadeck import`: writes another format's checkpoint as a store's first."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from deltadeck.convert.foreign import Foreign
from deltadeck.convert.objects import write_tensors
from deltadeck.convert.opening import name_state, open_foreign, reading
from deltadeck.convert.stream import Summary, visible
from deltadeck.errors import ConfigError, StateError
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.backends.probe import probe
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import with_catalog
from deltadeck.store.format import keys, layers, nodes, records
from deltadeck.store.format.records import Commit, RankState
from deltadeck.train.state import packing, tree
from deltadeck.train.state.pieces import dtype_name


def import_checkpoint(path: Path, store: Store, step: int | None, name: str | None) -> Summary:
    with reading(path):
        foreign = open_foreign(path)
        state = name_state(foreign, name)
        trees, tensors = _flatten(state, foreign)
    step = foreign.step if step is None else step
    probe(store)
    _require_empty(store)
    claim = timeline.claim(store, None, ranks=1, assumed=None)
    point = claim.first
    _require_empty(store)  # A trainer may have committed just before the claim shut it out.
    size = sum(tensor.nbytes for tensor in tensors.values())
    with reading(path), byte_progress("importing", size) as advance:
        shards = write_tensors(store, point, tensors, foreign, advance)
    written = sum(layers.stored_size(shard.box, shard.chunks) for shard in shards)
    commit = Commit(step, time.time(), True, written, RankState(trees, shards))
    timeline.commit(store, point, 0, records.encode(keys.commit(point, 0), commit), claim.stamp)
    return Summary(step, visible(state), sum(not nodes.is_packed(name) for name in tensors), size)


def _require_empty(store: Store) -> None:
    if with_catalog(store, lambda catalog: catalog.head):
        raise ConfigError(f"{store.uri} holds checkpoints; import into a new store")


def _flatten(state: Mapping[str, Any], foreign: Foreign) -> tuple[bytes, dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def add(tensor: torch.Tensor, path: nodes.Path) -> nodes.Table:
        name = nodes.table_name(path, tensors)
        dtype_name(tensor, name)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise StateError(f"{name} is a {type(tensor).__name__}; save it whole, or with DCP")
        if sum(math.prod(part.sizes) for part in foreign.slices(tensor)) != tensor.numel():
            raise ValueError(f"it does not hold all the data of {name}")
        tensors[name] = tensor
        return nodes.Table(name, sharded=id(tensor) in foreign.sharded)

    trees = {}
    for name, value in state.items():
        pack = nodes.is_users(name)
        node = tree.flatten(value, (name,), add, pack)
        trees[name] = packing.pack_tree(node, (name,), add) if pack else node
    return nodes.encode(trees), tensors
