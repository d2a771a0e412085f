"""One look at the live state: its trees, and the pieces of its tensors. Nothing is copied."""

from collections.abc import Mapping
from typing import Any

import torch

from deltadeck.errors import StateError
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Node, Path, Table
from deltadeck.train.state import tree
from deltadeck.train.state.pieces import Piece, is_sharded, pieces_of


class Snapshot:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.tensors: dict[str, tuple[torch.Tensor, Path]] = {}
        self.pieces: dict[str, list[Piece]] = {}
        self._at_address: dict[int, list[Piece]] = {}
        self.trees: dict[str, Node] = {}
        for name, value in values.items():
            try:
                self.trees[name] = tree.flatten(value, (name,), self._add)
            except RecursionError:
                raise StateError(f"{name} contains itself, or is nested too deeply") from None

    def all_pieces(self) -> list[Piece]:
        return [piece for pieces in self.pieces.values() for piece in pieces]

    def _add(self, tensor: torch.Tensor, path: Path) -> Table:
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
    return piece.tensor.stride(), piece.tensor.is_conj(), piece.tensor.is_neg(), *piece[1:4]
