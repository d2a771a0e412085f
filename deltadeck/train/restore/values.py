"""Reads stored trees into new values on the CPU, where there is nothing live to restore into."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from deltadeck.fingerprint.cpu import Span
from deltadeck.progress import byte_progress
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import layers, nodes
from deltadeck.store.format.nodes import Node
from deltadeck.train.restore.budget import MemoryBudget
from deltadeck.train.restore.source import Source
from deltadeck.train.state import tree
from deltadeck.train.state.pieces import as_array
from deltadeck.verify.tables import box_of, content_of, read_tables


def read_tensors(
    store: Store,
    source: Source,
    trees: Mapping[str, Node],
    show: bool = False,
    rank: int | None = None,
) -> dict[str, torch.Tensor]:
    """Every table of these trees, whole and proved. Those that were tied come back tied.

    `rank` says whose tables to read, if not those of the source's own rank.
    """
    rank = source.rank if rank is None else rank
    tensors: dict[str, torch.Tensor] = {}
    made: dict[Hashable, torch.Tensor] = {}
    tables, budget = [], None
    for table, _ in (found for node in trees.values() for found in nodes.tables_in(node, ())):
        shards, budget = source.tables.shards(table.name, rank), budget or MemoryBudget()
        content = content_of(shards)
        if content not in made:
            tensor = made[content] = budget.empty(table.name, shards[0])
            if (box := box_of(shards)).size:
                tables.append((shards, as_array(Span(tensor.data_ptr(), box.width, tensor), box)))
        tensors[table.name] = made[content]
    if tables:
        sizes = (layers.stored_size(s.box, s.chunks) for own, _ in tables for s in own)
        with byte_progress("loading", lambda: sum(sizes), show) as advance:
            read_tables(store, tables, advance)
    return tensors


def read_value(store: Store, source: Source, node: Node, rank: int | None = None) -> Any:
    tensors = read_tensors(store, source, {"": node}, rank=rank)
    return tree.unflatten(node, lambda table: tensors[table.name])


def child(node: Node, key: str | int) -> Node:
    """The entry of a dict's tree, or None."""
    return entries(node).get(key)


def entries(node: Node) -> dict[str | int, Node]:
    """The entries of a dict's tree whose keys are strings or whole numbers."""
    pairs = zip(node.keys, node.values, strict=False) if isinstance(node, nodes.Dict) else ()
    return {key: value for key, value in pairs if isinstance(key, str | int)}
