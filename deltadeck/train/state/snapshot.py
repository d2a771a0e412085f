"""One look at the live state: its trees, and the pieces of its tensors. No tensor is copied."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from deltadeck.errors import StateError
from deltadeck.store.format import nodes
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.nodes import Node, Path, Table
from deltadeck.train.state import packing, tree
from deltadeck.train.state.pieces import Piece, is_sharded, pieces_of

_TABLE_BYTES = 256
"""About the most that a tensor adds to a tree, with its key and its module's metadata."""


class _Plan(msgspec.Struct, gc=False):
    """How a plain tensor is stored, for as long as it has this dtype, shape and device."""

    layout: tuple[torch.dtype, torch.Size, torch.device]
    table: Table
    piece: tuple[str, str, tuple[int, ...], Box]


Plan = dict[Path, _Plan]


class Snapshot:
    def __init__(
        self, values: Mapping[str, Any], pack: bool = False, plan: Plan | None = None
    ) -> None:
        """With `pack`, the user's large Python values become tables, as they are stored.

        The `plan` of an earlier snapshot spares describing each tensor anew. It holds no tensor.
        """
        self._earlier_plan = plan or {}
        self.plan: Plan = {}
        self.tensors: dict[str, tuple[torch.Tensor, Path]] = {}
        self.pieces: dict[str, list[Piece]] = {}
        self.trees: dict[str, Node] = {}
        self._at_address: dict[int, list[Piece]] = {}
        self._encoded: dict[str, Any] = {}
        for name, value in values.items():
            try:
                self._add_member(name, value, pack and nodes.is_users(name))
            except RecursionError:
                raise StateError(f"{name} contains itself, or is nested too deeply") from None

    def all_pieces(self) -> list[Piece]:
        return [piece for pieces in self.pieces.values() for piece in pieces]

    def encode(self) -> bytes:
        return nodes.encode(self.trees | self._encoded)

    def _add_member(self, name: str, value: Any, pack: bool) -> None:
        before = len(self.tensors)
        node = self.trees[name] = tree.flatten(value, (name,), self._add_tensor, pack)
        if pack:
            data = msgspec.msgpack.encode(node)
            if len(data) < packing.LARGE_BYTES + _TABLE_BYTES * (len(self.tensors) - before):
                self._encoded[name] = msgspec.Raw(data)
            else:
                self.trees[name] = packing.pack_tree(node, (name,), self._add_tensor)

    def _add_tensor(self, tensor: torch.Tensor, path: Path) -> Table:
        plan = self._earlier_plan.get(path)
        if (
            plan
            and type(tensor) is torch.Tensor
            and not tensor.is_nested
            and plan.layout == (tensor.dtype, tensor.shape, tensor.device)
            and plan.table.name not in self.tensors
        ):
            table = plan.table
            pieces = [Piece._make((*plan.piece, tensor, None))]
            self.plan[path] = plan
        else:
            table, pieces = self._describe(tensor, path)
        for number, piece in enumerate(pieces):
            address = piece.tensor.data_ptr()
            if address in self._at_address:
                pieces[number] = self._tie(piece, self._at_address[address])
            else:
                self._at_address[address] = [piece]
        self.tensors[table.name], self.pieces[table.name] = (tensor, path), pieces
        return table

    def _describe(self, tensor: torch.Tensor, path: Path) -> tuple[Table, list[Piece]]:
        name = nodes.table_name(path, self.tensors)
        pieces = pieces_of(tensor, name)
        table = Table(name, is_sharded(tensor), any(piece.tensor.is_cuda for piece in pieces))
        if type(tensor) is torch.Tensor and name == nodes.dotted(path):
            layout, (piece,) = (tensor.dtype, tensor.shape, tensor.device), pieces
            self.plan[path] = _Plan(layout, table, (name, piece.dtype, piece.shape, piece.box))
        return table, pieces

    def _tie(self, piece: Piece, at_same_address: list[Piece]) -> Piece:
        for other in at_same_address:
            if other.name != piece.name and piece.box.size and _view(other) == _view(piece):
                return piece._replace(tied_to=other.name)
        at_same_address.append(piece)
        return piece


def _view(piece: Piece) -> tuple[object, ...]:
    """What two pieces at one address must share to be the same tensor."""
    tensor = piece.tensor
    return tensor.stride(), tensor.is_conj(), tensor.is_neg(), piece.dtype, piece.shape, piece.box
