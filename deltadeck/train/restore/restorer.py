"""Loads a checkpoint into live objects, in place, and proves that they now equal it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from deltadeck.errors import Damaged, DeltaDeckError, StateError
from deltadeck.log import log
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import HIDDEN, RNG, Node, Path, Table
from deltadeck.store.format.records import Shard
from deltadeck.train.capture.scanner import DirtyScanner
from deltadeck.train.distributed.ranks import Ranks
from deltadeck.train.process import collector_paused
from deltadeck.train.restore import proof
from deltadeck.train.restore.combine import prune
from deltadeck.train.restore.source import Choice, Source
from deltadeck.train.restore.tensor_reader import Filled, MemoryBudget, fill
from deltadeck.train.state import tree
from deltadeck.train.state.adapters import Adapter
from deltadeck.train.state.pieces import TORCH_DTYPES, Piece, dtype_name, is_sharded, pieces_of
from deltadeck.train.state.snapshot import Snapshot
from deltadeck.verify.checkpoints import add_recovery_hint


@collector_paused()
def restore(
    store: Store,
    choose: Callable[[Catalog], Choice | None],
    adapters: Mapping[str, Adapter],
    ranks: Ranks,
    scanner: DirtyScanner,
) -> tuple[Choice, Filled] | None:
    """Rank 0 chooses and all follow. Leaves `scanner` with the prints of what was restored."""
    choice = None
    while True:
        try:
            choice = ranks.lead(lambda: with_catalog(store, choose))
            return choice and (choice, _Restore(store, choice, adapters, ranks).run(scanner))
        except Damaged as damage:
            planned, choice = choice and choice.version, None
            ranks.lead(lambda planned=planned, damage=damage: _judge(store, planned, damage))  # type: ignore[misc]


def _judge(store: Store, planned: int | None, damage: Damaged) -> None:
    """Return if a merge has replaced objects since the plan, which calls for another."""
    if planned is None or Catalog(store).version == planned:
        raise add_recovery_hint(store, damage) from damage


class _Restore:
    def __init__(
        self, store: Store, choice: Choice, adapters: Mapping[str, Adapter], ranks: Ranks
    ) -> None:
        self._store, self._adapters, self._ranks = store, adapters, ranks
        self._rank, count = ranks.place
        self._source = Source(choice, self._rank if len(choice.manifest.ranks) == count else None)
        self._budget = MemoryBudget()
        self._trees: dict[str, Node] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        self._pieces: dict[str, list[Piece]] = {}

    def run(self, scanner: DirtyScanner) -> Filled:
        ranks, source = self._ranks, self._source
        views = ranks.gather(self._plan)  # No tensor is touched until every rank finds a match.
        taken = {name for names, _ in views for name in names}
        for name in {name for _, skipped in views for name in skipped} - taken:
            raise StateError(f"step {source.step} has {name}, which no rank has; {_way_out(name)}")
        work = [
            (piece, source.shards(name))
            for name, pieces in self._pieces.items()
            for piece in pieces
            if not piece.tied_to
        ]
        filled = ranks.gather(lambda: fill(self._store, work, ranks.rank == 0))[ranks.rank]
        pieces: list[Piece] = []
        ranks.gather(lambda: pieces.extend(self._load(scanner)))
        for name in proof.check(self._store, source, ranks, pieces, scanner):
            raise StateError(
                f"{name} does not equal that of step {source.step} after load_state_dict(); if"
                f" `deltadeck verify` finds the store whole, that method changes what it is given"
            )
        for shard in scanner.shards.values():
            shard.tracker.mark_all(False)
        scanner.release(keep_tensors=False)
        return filled

    def _plan(self) -> tuple[list[str], list[str]]:
        """Find each stored tensor a home. Returns those found one, and those left to others."""
        source, live = self._source, self._peek()
        skipped = []
        for name, adapter in self._adapters.items():
            if name == RNG:  # Ranks that are new keep their own.
                if self._rank < len(source.trees) and RNG in source.trees[self._rank]:
                    self._trees[name] = source.trees[self._rank][RNG]
                continue
            if HIDDEN in name:
                if not any(name in trees for trees in source.trees):
                    continue
            elif name not in source.names():
                raise StateError(f'step {source.step} has no "{name}"; exclude "{name}"')
            node, fixed = source.tree(name), {(name, *path) for path in adapter.fixed()}
            for table, path in nodes.tables_in(node, (name,)):
                if not self._place(table, path, adapter, live, path in fixed):
                    skipped.append(table.name)
            for table_name, (tensor, path) in live.tensors.items():
                required = path in fixed or (path[0] == name and is_sharded(tensor))
                if required and table_name not in source.tables and live.pieces[table_name]:
                    raise StateError(f"step {source.step} has no {table_name}; {_way_out(name)}")
            self._trees[name] = prune(node, lambda table: table.name not in self._tensors)
        return list(self._tensors), skipped

    def _peek(self) -> Snapshot:
        return Snapshot({name: adapter.peek() for name, adapter in self._adapters.items()})

    def _place(
        self, table: Table, path: Path, adapter: Adapter, live: Snapshot, fixed: bool
    ) -> bool:
        name, step = table.name, self._source.step
        stored = self._source.shards(name)[0]
        model = adapter.model_for(path[1:])
        if name in live.tensors:
            tensor = live.tensors[name][0]
            shape, dtype = tuple(tensor.size()), dtype_name(tensor, name)
            matches = (shape, dtype) == (stored.shape, stored.dtype)
            if not matches and (fixed or is_sharded(tensor)):
                raise StateError(_mismatch(stored, shape, dtype, step, path[0], adapter.remedy))
            if is_sharded(tensor) and adapter.rigid(path[1:]):
                boxes = {shard.box for shard in self._source.shards(name)}
                if any(piece.box not in boxes for piece in live.pieces[name]):
                    raise StateError(
                        f"{name} means something only in the {len(boxes)} shard(s) that step {step}"
                        f' has it in; restore with that plan, or exclude "{path[0]}"'
                    )
            if matches and (is_sharded(tensor) or adapter.in_place(tensor)):
                self._tensors[name], self._pieces[name] = tensor, self._untie(live.pieces[name])
                return True
            model = tensor
        if model is not None and tuple(model.size()) == stored.shape:
            tensor = torch.empty_like(model, dtype=TORCH_DTYPES[stored.dtype])
        elif table.sharded and self._ranks.count > 1:
            return False
        else:
            device = "cuda" if table.on_gpu and torch.cuda.is_available() else "cpu"
            tensor = self._budget.empty(stored, device)
        self._tensors[name], self._pieces[name] = tensor, pieces_of(tensor, name)
        return True

    def _untie(self, pieces: list[Piece]) -> list[Piece]:
        """A tied tensor is read under its first name, if that name is being read in place too."""

        def read_already(piece: Piece) -> bool:
            others = self._pieces.get(piece.tied_to or "", [])
            return any(other.tensor.data_ptr() == piece.tensor.data_ptr() for other in others)

        return [piece if read_already(piece) else piece._replace(tied_to=None) for piece in pieces]

    def _load(self, scanner: DirtyScanner) -> list[Piece]:
        """Hand everything to its owner, and scan what the owners then say that they hold."""
        for name, node in self._trees.items():
            if name != RNG:
                self._hand_over(name, node)
        live = self._peek()
        pieces = [
            piece._replace(tied_to=None) if piece.tied_to not in self._pieces else piece
            for name, own in self._pieces.items()
            for piece in live.pieces.get(name, own)
        ]
        scanner.scan(pieces)
        if RNG in self._trees:
            self._hand_over(RNG, self._trees[RNG])
        for name in self._source.names():
            if name not in (*self._adapters, RNG) and HIDDEN not in name and not self._ranks.rank:
                log.info('"%s" of step %d is not restored', name, self._source.step)
        return pieces

    def _hand_over(self, name: str, node: Node) -> None:
        value: Any = tree.unflatten(node, lambda table: self._tensors[table.name])
        try:
            self._adapters[name].load(value)
        except DeltaDeckError:
            raise
        except Exception as error:
            raise StateError(
                f'"{name}" does not match step {self._source.step}: {error}; {_way_out(name)}'
            ) from error


def _way_out(name: str) -> str:
    return f'make it as it was, or exclude "{name.partition(".")[0]}"'


def _mismatch(
    stored: Shard, shape: tuple[int, ...], dtype: str, step: int, adapter: str, fix: str
) -> str:
    if shape == stored.shape:
        ours, theirs, fix = f"dtype {dtype}", stored.dtype, "convert it"
    elif shape and stored.shape and shape[1:] == stored.shape[1:]:
        ours, theirs = f"{shape[0]:,} rows", f"{stored.shape[0]:,}"
    else:
        ours, theirs = f"shape {shape}", str(stored.shape)
    return f'{stored.name} has {ours} but step {step} has {theirs}; {fix}, or exclude "{adapter}"'
