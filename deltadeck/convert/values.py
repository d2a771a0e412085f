"""A selection as the values that `load` would return, for the formats that torch writes."""

from typing import Any, NamedTuple

import torch

from deltadeck.convert.exporting import Selection
from deltadeck.convert.trees import plain_tables
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.nodes import Table
from deltadeck.store.format.records import Shard
from deltadeck.train.state import tree
from deltadeck.train.state.pieces import TORCH_DTYPES
from deltadeck.verify.tables import box_of, content_of, read_tables


class Values(NamedTuple):
    state: dict[str, Any]
    """Its tensors are stand-ins without data, unless they are parts of another value."""
    shards: dict[int, list[Shard]]
    """The rows of each stand-in, by its `id`. Tied tensors have one stand-in."""


def values_of(store: Store, selection: Selection) -> Values:
    trees = {name: selection.trees[name] for name in selection.names}
    plain, stand_ins, streamed = plain_tables(trees), {}, {}

    def supply(table: Table) -> torch.Tensor:
        shards = selection.tables[table.name]
        shape, dtype = shards[0].shape, TORCH_DTYPES[shards[0].dtype]
        if table.name not in plain:
            tensor, box = torch.empty(shape, dtype=dtype), box_of(shards)
            if box.size:
                rows = tensor.view(-1).view(torch.uint8).view(box.rows, box.width)
                read_tables(store, [(shards, rows.numpy())])
            return tensor
        if (content := content_of(shards)) not in stand_ins:
            stand_ins[content] = torch.empty(shape, dtype=dtype, device="meta")
            streamed[id(stand_ins[content])] = shards
        return stand_ins[content]

    state = {name: tree.unflatten(node, supply, stand_ins=True) for name, node in trees.items()}
    return Values(state, streamed)
