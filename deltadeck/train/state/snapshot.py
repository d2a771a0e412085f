"""One look at the live state: its trees, and the pieces of its tensors. No tensor is copied."""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from deltadeck.errors import StateError
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Node, Path, Table
from deltadeck.train.state import packing, tree
from deltadeck.train.state.pieces import Piece, is_sharded, pieces_of

_TABLE_BYTES = 256
"""About the most that a tensor adds to a tree, with its key and its module's metadata."""


class Snapshot:
    def __init__(self, values: Mapping[str, Any], pack: bool = False) -> None:
        """With `pack`, the user's large Python values become tables, as they are stored."""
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
        name = nodes.table_name(path, self.tensors)
        pieces = pieces_of(tensor, name)
        on_gpu = False
        for number, piece in enumerate(pieces):
            on_gpu |= piece.tensor.is_cuda
            earlier = self._at_address.setdefault(piece.tensor.data_ptr(), [])
            for other in earlier:
                if other.name != name and piece.box.size and _view(other) == _view(piece):
                    pieces[number] = piece._replace(tied_to=other.name)
                    break
            else:
                earlier.append(piece)
        self.tensors[name], self.pieces[name] = (tensor, path), pieces
        return Table(name, is_sharded(tensor), on_gpu)


def _view(piece: Piece) -> tuple[object, ...]:
    """What two pieces at one address must share to be the same tensor."""
    tensor = piece.tensor
    return tensor.stride(), tensor.is_conj(), tensor.is_neg(), piece.dtype, piece.shape, piece.box
