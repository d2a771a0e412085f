"""The shards that this rank holds, and the search for their changed rows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.fingerprint.tracker import Copy, RowFingerprints, Rows
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Chunk
from deltadeck.train.capture.engines import Engines
from deltadeck.train.state.pieces import Piece, group_rows, span_of, table_heights

_NO_TENSOR = torch.empty(0)


@dataclass(eq=False, slots=True)
class ShardState:
    """A shard that this rank holds, and how far it has been written."""

    piece: Piece
    position: int
    """Its place among this rank's shards of the same table, which outlasts a resize."""
    tracker: RowFingerprints
    device: torch.device
    owned: bool = False
    """Whether its clean rows are in this rank's own chunks. If not, owning it means writing all."""
    exclusive: bool = False
    """True once it is known that no other rank has the same box of the same table."""
    chunks: list[Chunk] = field(default_factory=list)
    """The chunks that were staged since the last commit."""
    extends: bool = False
    """True if `chunks` adds to the previous commit's chunks, and does not replace them."""
    rows: Rows = field(init=False)
    """What the engine is given. Its matrix is None while the tensor is released."""
    released: Piece = field(init=False)
    """The piece without its tensor."""

    def __post_init__(self) -> None:
        self.rows = Rows(self.tracker, None)
        self.released = self.piece._replace(tensor=_NO_TENSOR)

    def attached(self) -> Rows:
        """The shard's rows, in the memory where its tensor is now."""
        if self.rows.matrix is None:
            self.rows.matrix = span_of(self.piece)
        return self.rows


Refresh = Callable[[Sequence[ShardState]], None]
"""Scans shards, each as its `rows` say."""


class DirtyScanner:
    def __init__(self) -> None:
        self.shards: dict[tuple[str, Box], ShardState] = {}
        self.engines = Engines()
        self.guide: Callable[[Sequence[ShardState], Refresh, bool], None] | None = None
        """If set, it chooses the rows that `find_changes` reads."""

    def track(self, pieces: Iterable[Piece]) -> None:
        """Track exactly these pieces from now on. It reads no row, and an error changes nothing."""
        pieces, known, shards = list(pieces), self.shards, {}
        changes: _LayoutChanges | None = None
        previous, position = None, 0
        for piece in pieces:
            name, dtype, shape, box, tensor, tied_to = piece
            previous, position = name, position + 1 if name == previous else 0
            if tied_to:
                continue
            matrix, shard = span_of(piece), known.get((name, box))
            if not (
                shard
                and shard.position == position
                and shard.piece.shape == shape
                and shard.piece.dtype == dtype
                and shard.device == tensor.device
            ):
                changes = changes or _LayoutChanges(self.engines, known.values(), pieces)
                shard = changes.state_for(piece, position, matrix)
            shard.piece, shard.rows.matrix = piece, matrix
            shards[name, box] = shard
        self.shards = shards

    def scan(self, pieces: Iterable[Piece]) -> None:
        """Track exactly these pieces, and read all their rows. Every digest is then exact."""
        self.track(pieces)
        self.refresh(self.shards.values())

    def refresh(self, shards: Collection[ShardState]) -> None:
        """Read all rows of some tracked shards."""
        self.engines.follow_training()
        for shard in shards:
            shard.rows = Rows(shard.tracker, shard.attached().matrix)
        self._scan(shards)

    def find_changes(self, thorough: bool, alone: bool) -> None:
        """Flag the changed rows of all shards, for a checkpoint.

        Where no other rank needs a shard's digest, rows that are sure to be copied may be left
        unread. That digest is then exact only once they have been gathered.
        """
        shards = list(self.shards.values())
        for shard in shards:
            shard.rows.deferred = alone or shard.exclusive
        if self.guide:
            self.guide(shards, self._scan, thorough)
        else:
            self._scan(shards)

    def _scan(self, shards: Iterable[ShardState]) -> None:
        by_device: dict[torch.device, list[Rows]] = defaultdict(list)
        for shard in shards:
            by_device[shard.device].append(shard.rows)
        self.engines.scan(by_device)

    def digest(self, piece: Piece) -> int:
        return self.shards[piece.tied_to or piece.name, piece.box].tracker.digest

    def mark_all(self, shard: ShardState, dirty: bool) -> None:
        self.engines.of(shard.device).mark_all(shard.tracker, dirty)

    def mark_clean(self) -> None:
        """Note that the store holds every row as it was last scanned."""
        for shard in self.shards.values():
            self.mark_all(shard, False)

    def gather(
        self, copies: dict[torch.device, list[Copy]], arena: NDArray[np.uint8]
    ) -> list[Callable[[], None]]:
        """Take rows. The arena holds them once the functions returned have been called."""
        for own in copies.values():
            for copy in own:
                copy.rows.tracker.clear(copy.cut)
        return self.engines.gather(copies, arena)

    def release(self, keep_tensors: bool) -> None:
        """Let go of the user's tensors, some of which are copies that `state_dict` made."""
        for shard in self.shards.values():
            shard.rows.matrix = None
            if keep_tensors:
                # An alias keeps its shape and its memory, whatever the user makes of the original.
                shard.piece = shard.piece._replace(tensor=shard.piece.tensor.detach())
            else:
                shard.piece = shard.released

    def close(self) -> None:
        self.shards.clear()
        self.guide = None
        self.engines.close()


class _LayoutChanges:
    """Makes the state of shards that are new, or that have been resized."""

    def __init__(self, engines: Engines, known: Iterable[ShardState], pieces: list[Piece]) -> None:
        self._engines, self._heights = engines, table_heights(pieces)
        self._known = {(shard.piece.name, shard.position): shard for shard in known}

    def state_for(self, piece: Piece, position: int, matrix: object) -> ShardState:
        device, box = piece.tensor.device, piece.box
        engine, old = self._engines.of(device), self._known.get((piece.name, position))
        if old is None or old.device != device or _row_type(old.piece) != _row_type(piece):
            tracker = engine.track(box, group_rows(piece, self._heights), matrix)
            return ShardState(piece, position, tracker, device)
        tracker = old.tracker if box == old.piece.box else engine.resize(old.tracker, box, matrix)
        history = old.owned, old.exclusive, old.chunks, old.extends
        return ShardState(piece, position, tracker, device, *history)


def _row_type(piece: Piece) -> tuple[object, ...]:
    """What a shard must keep for its stored rows to stay of use."""
    return piece.dtype, len(piece.shape), piece.shape[1:], piece.box.column, piece.box.width
