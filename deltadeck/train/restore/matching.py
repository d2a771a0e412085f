"""Matches a checkpoint's tensors to the live state's, before any of them is written to."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from msgspec.structs import replace

from deltadeck.errors import StateError
from deltadeck.store.catalog.tables import StoredTable
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.nodes import HIDDEN, RNG, Dict, Node, Path, Table
from deltadeck.store.format.records import Shard
from deltadeck.train.restore import advice
from deltadeck.train.restore.budget import MemoryBudget
from deltadeck.train.restore.combine import prune
from deltadeck.train.restore.piece_reader import Read
from deltadeck.train.restore.source import Source
from deltadeck.train.restore.values import entries
from deltadeck.train.state.adapters import Adapter, ModuleAdapter, TensorAdapter
from deltadeck.train.state.pieces import (
    TORCH_DTYPES,
    Piece,
    dtype_name,
    is_sharded,
    new_memory,
    pieces_of,
    shape_of,
)
from deltadeck.train.state.snapshot import Snapshot
from deltadeck.verify.tables import content_of

_TWIN = re.compile(r"#\d+$")


class LiveForm(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str) -> "LiveForm":
        return cls(dtype_name(tensor, name), shape_of(tensor))


@dataclass
class Omitted:
    """What a match leaves to others."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """Live tensors that have their values by the time that they are handed over."""
    entries: set[tuple[str, int | str]] = field(default_factory=set)
    """Entries of optimizers' states, each by its optimizer and its key."""

    def covers(self, path: Path) -> bool:
        return bool(self.entries) and path[1:2] == ("state",) and path[:3:2] in self.entries

    def remove_from(self, name: str, node: Node) -> Node:
        """A member's tree, without the omitted entries."""
        state = entries(node).get("state") if self.entries else None
        if not (isinstance(node, Dict) and isinstance(state, Dict)):
            return node
        kept = {key: own for key, own in entries(state).items() if (name, key) not in self.entries}
        fewer = replace(state, keys=list(kept), values=list(kept.values()))
        return replace(node, values=[fewer if own is state else own for own in node.values])


def peek(adapters: Mapping[str, Adapter]) -> Snapshot:
    return Snapshot({name: adapter.peek() for name, adapter in adapters.items()})


class Match:
    """Where each stored tensor goes on this rank. Raises StateError for state that does not fit."""

    def __init__(
        self,
        source: Source,
        adapters: Mapping[str, Adapter],
        gpu: torch.device | None,
        alone: bool,
        omitted: Omitted,
    ) -> None:
        self._source, self._gpu, self._alone, self._omitted = source, gpu, alone, omitted
        self._live, self._budget = peek(adapters), MemoryBudget()
        self.trees: dict[str, Node] = {}
        """What to hand to each member. A module that reading alone completes is left out."""
        self.tensors = dict(omitted.tensors)
        self.reads: dict[str, list[Read]] = {}
        """By table. A piece that is `tied_to` another table is read under that name."""
        self.others: list[str] = []
        """The sharded tables that this rank has no part in."""
        # Tables with equal paths are told apart by a number, which may differ until all is loaded.
        self._twins = any(map(_TWIN.search, source.tables.names()))
        self.transparent = {
            name for name, adapter in adapters.items() if not self._twins and adapter.transparent()
        }
        self._claims: dict[tuple[str, Box], Read] = {}
        self._made: dict[Hashable, str] = {}
        # Where tensors share memory, a model has the first claim to it.
        owners = ModuleAdapter, TensorAdapter
        for name in sorted(adapters, key=lambda name: not isinstance(adapters[name], owners)):
            if name != RNG and (HIDDEN not in name or source.has(name)):
                self._match_member(name, adapters[name])
        self.trees = {name: self.trees[name] for name in adapters if name in self.trees}

    def _match_member(self, name: str, adapter: Adapter) -> None:
        source, live = self._source, self._live
        if HIDDEN not in name and name not in (names := source.names()):
            has = advice.listed([f'"{other}"' for other in names if nodes.is_users(other)])
            raise StateError(
                f'step {source.step} has no "{name}"; exclude "{name}", or {advice.WARM_START}.'
                f" It has {has}"
            )
        node = self._omitted.remove_from(name, source.tree(name))
        found = list(nodes.tables_in(node, (name,)))
        stored = source.tables if self._twins else {table.name for table, _ in found}
        copies = isinstance(adapter, ModuleAdapter) and name in self.transparent
        own = list(nodes.tables_in(live.trees[name], (name,)))
        fixed = {p for _, p in own if len(p) == 2} if copies else _fixed(name, adapter)
        for table, path in own:
            required = (table.sharded and not self._omitted.covers(path)) or _is_in(path, fixed)
            if required and table.name not in stored and live.pieces[table.name]:
                has = advice.nearest(table.name, [table.name for table, _ in found])
                way_out = advice.way_out(name)
                raise StateError(f"step {source.step} has no {table.name}; {way_out}. It has {has}")
        if copies:
            self._check_keys(name, node)
        for table, path in found:
            if table.name not in self._omitted.tensors:
                self._match_table(table, path, adapter, _is_in(path, fixed))
        if not (copies and all(_is_in(path, fixed) for _, path in found + own)):
            self.trees[name] = prune(node, lambda table: table.name not in self.tensors)

    def _check_keys(self, name: str, node: Node) -> None:
        own = entries(self._live.trees[name])
        if unexpected := [str(key) for key in entries(node) if key not in own]:
            raise StateError(
                f'"{name}" does not match step {self._source.step}. Unexpected keys in the'
                f" checkpoint: {advice.listed(unexpected)}; {advice.way_out(name)}"
            )

    def _match_table(self, table: Table, path: Path, adapter: Adapter, fixed: bool) -> None:
        name, stored = table.name, self._source.describe(table.name)
        model = None
        if name in self._live.tensors and self._live.tensors[name][1][0] == path[0]:
            model = self._live.tensors[name][0]
            form, sharded = LiveForm.of(model, name), is_sharded(model)
            matches = form == (stored.dtype, stored.shape)
            if not matches and (fixed or sharded):
                remedy = "convert it" if form.shape == stored.shape else adapter.remedy
                difference = advice.difference(name, form, stored, self._source.step)
                raise StateError(f"{difference}; {advice.way_out(name, remedy)}")
            if sharded and adapter.rigid(path[1:]):
                self._require_same_shards(name, stored)
            usable = matches and (sharded or adapter.in_place(model))
            if usable and self._claim(name, model, fixed or sharded):
                return
        else:
            model = adapter.model_for(path[1:])
        if model is not None and tuple(model.size()) == stored.shape:
            tensor = new_memory(torch.empty_like(model, dtype=TORCH_DTYPES[stored.dtype]))
        elif table.sharded and not self._alone:
            self.others.append(name)
            return
        else:
            tensor = self._budget.empty(name, stored, self._gpu if table.on_gpu else None)
        self._adopt(name, tensor)

    def _require_same_shards(self, name: str, stored: StoredTable) -> None:
        for piece, shards in map(self._read, self._live.pieces[name]):
            if all(shard.box != piece.box for shard in shards):
                raise StateError(
                    f"{name} means something only in the {len(stored.boxes)} shard(s) that step"
                    f" {self._source.step} has it in; restore with that plan"
                )

    def _claim(self, name: str, tensor: torch.Tensor, required: bool) -> bool:
        """Read into a live tensor, unless its memory is taken by a table with other values."""
        reads = []
        for piece in self._live.pieces[name]:
            memory = piece.tied_to or name, piece.box
            read = self._read(piece._replace(tied_to=None) if piece.tied_to else piece)
            first = self._claims.setdefault(memory, read)
            if first is not read:
                if _digests(first.shards) != _digests(read.shards):
                    if not required:
                        return False
                    raise StateError(
                        f"{name} shares its memory with {first.piece.name}, but step"
                        f" {self._source.step} holds different values for them;"
                        f" {advice.way_out(name, 'untie them')}"
                    )
                read = Read(piece._replace(tied_to=first.piece.name), read.shards)
            reads.append(read)
        self.tensors[name], self.reads[name] = tensor, reads
        return True

    def _adopt(self, name: str, tensor: torch.Tensor) -> None:
        """Read into a new tensor. Tables that were one tensor when they were saved share it."""
        reads = [self._read(piece) for piece in pieces_of(tensor, name)]
        if type(tensor) is torch.Tensor and tensor.numel() and reads[0].shards:
            first = self._made.setdefault((content_of(reads[0].shards), tensor.device), name)
            if first != name:
                tensor = self.tensors[first]
                reads = [Read(p._replace(tensor=tensor, tied_to=first), s) for p, s in reads]
        self.tensors[name], self.reads[name] = tensor, reads

    def _read(self, piece: Piece) -> Read:
        return Read(piece, self._source.shards(piece.name, [piece.box]))


def _fixed(name: str, adapter: Adapter) -> set[Path]:
    return {(name, *path) for path in adapter.fixed()}


def _is_in(path: Path, paths: set[Path]) -> bool:
    """A stored key may be a node that cannot be hashed."""
    return len(path) <= 2 and isinstance(path[-1], str) and path in paths


def _digests(shards: list[Shard]) -> set[tuple[Box, int]]:
    return {(shard.box, shard.digest) for shard in shards}
