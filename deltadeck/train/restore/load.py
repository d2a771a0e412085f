"""`deltadeck.load`: a checkpoint as plain state dicts, with no model."""

from typing import Any

import torch

from deltadeck.errors import ConfigError, Damaged
from deltadeck.store.backends.uri import Uri, open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import nodes
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.restore import proof
from deltadeck.train.restore.source import Choice, Source, check_step
from deltadeck.train.restore.tensor_reader import MemoryBudget, fill
from deltadeck.train.state import tree
from deltadeck.train.state.pieces import pieces_of
from deltadeck.verify.checkpoints import add_recovery_hint, mismatch


def load(uri: Uri, step: int | None = None, *, rank: int = 0) -> dict[str, Any]:
    """The newest checkpoint, or that of `step`, as `{name: state dict or tensor}` on the CPU.

    Sharded tensors come whole. State that differs from rank to rank is `rank`'s.
    """
    store, step = open_store(uri), check_step(step)
    try:
        return with_catalog(store, lambda catalog: _load(catalog, step, rank))
    except Damaged as damage:
        raise add_recovery_hint(store, damage) from damage


def _load(catalog: Catalog, step: int | None, rank: int) -> dict[str, Any]:
    store, choice = catalog.store, Choice.of(catalog, step)
    if rank not in range(count := len(choice.manifest.ranks)):
        raise ConfigError(f"step {choice.checkpoint.step} has {count} rank(s), so no rank {rank}")
    source = Source(choice, rank)
    names = [name for name in source.names() if nodes.is_users(name)]
    trees = {name: source.tree(name) for name in names}
    tensors: dict[str, torch.Tensor] = {}
    tied: dict[object, torch.Tensor] = {}
    pieces, budget = [], MemoryBudget()
    for table, _ in (found for node in trees.values() for found in nodes.tables_in(node, ())):
        shards = source.shards(table.name)
        dtype, shape = shards[0].dtype, shards[0].shape
        content = dtype, shape, tuple(chunk for shard in shards for chunk in shard.chunks[:1])
        if content not in tied:
            tied[content] = budget.empty(shards[0])
            pieces += pieces_of(tied[content], table.name)
        tensors[table.name] = tied[content]
    fill(store, [(piece, source.shards(piece.name)) for piece in pieces], show=True)
    scanner = DirtyScanner()
    scanner.scan(pieces)
    for name in proof.check(store, source, Ranks(alone=True), pieces, scanner):
        raise mismatch(store, name)
    return {name: tree.unflatten(node, lambda t: tensors[t.name]) for name, node in trees.items()}
