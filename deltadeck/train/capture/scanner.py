"""The trackers of this rank's shards, and the engines that serve their devices."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.errors import StagingError
from deltadeck.fingerprint.cpu import CpuEngine
from deltadeck.fingerprint.tracker import Copy, Engine, RowFingerprints, Rows
from deltadeck.store.format.geometry import Box
from deltadeck.store.format.records import Chunk
from deltadeck.train.state.pieces import Piece, bytes_of


@dataclass(eq=False)
class ShardState:
    """A shard that this rank holds, and how far it has been written."""

    piece: Piece
    tracker: RowFingerprints
    device: torch.device
    owned: bool = False
    """Whether its clean rows are in this rank's own chunks. If not, owning it means writing all."""
    chunks: list[Chunk] = field(default_factory=list)
    """Written since the last commit."""
    extends: bool = False
    """Whether the last commit has chunks that lie under those."""
    matrix: object = None
    """Its bytes, from a scan until they are released."""

    def rows(self, only: object = None) -> Rows:
        if self.matrix is None:
            self.matrix = bytes_of(self.piece)
        return Rows(self.tracker, self.matrix, only)


Refresh = Callable[[Sequence[tuple[ShardState, object]]], None]
"""Scans shards: in each, the rows that its flags select, or all if those are None."""


class DirtyScanner:
    def __init__(self) -> None:
        self.shards: dict[tuple[str, Box], ShardState] = {}
        self._engines: dict[torch.device, Engine] = {}
        self._pinned: int | None = None
        self.guide: Callable[[Sequence[ShardState], Refresh, bool], None] | None = None
        """If set, it chooses the rows that a scan reads."""

    def scan(self, pieces: Iterable[Piece], thorough: bool = True) -> None:
        """Track exactly these pieces from now on, and find their changed rows."""
        known, self.shards = self.shards, {}
        for piece in pieces:
            if piece.tied_to:
                continue
            key, device = (piece.name, piece.box), piece.tensor.device
            shard = known.pop(key, None)
            if shard is None or shard.piece[:4] != piece[:4] or shard.device != device:
                shard = ShardState(piece, self._engine(device).track(piece.box), device)
            shard.piece, shard.matrix = piece, None
            self.shards[key] = shard
        if self.guide:
            self.guide(list(self.shards.values()), self._refresh, thorough)
        else:
            self._refresh([(shard, None) for shard in self.shards.values()])

    def _refresh(self, shards: Sequence[tuple[ShardState, object]]) -> None:
        by_device: dict[torch.device, list[Rows]] = defaultdict(list)
        for shard, only in shards:
            by_device[shard.device].append(shard.rows(only))
        for device in _gpus_first(by_device):
            self._engine(device).scan(by_device[device])

    def digest(self, piece: Piece) -> int:
        return self.shards[piece.tied_to or piece.name, piece.box].tracker.digest

    def gather(
        self, copies: Sequence[tuple[torch.device, Copy]], arena: NDArray[np.uint8], rehash: bool
    ) -> list[Callable[[], None]]:
        """Take rows. The arena holds them once the functions returned have been called."""
        by_device: dict[torch.device, list[Copy]] = defaultdict(list)
        for device, copy in copies:
            by_device[device].append(copy)
            copy.rows.tracker.clear(copy.cut)
        downloads = []
        for device in _gpus_first(by_device):
            if device.type == "cuda":
                self._pin(arena)
            downloads.append(self._engine(device).gather(by_device[device], arena, rehash))
        return [download for download in downloads if download]

    def release(self, keep_tensors: bool) -> None:
        """Let go of the user's tensors, some of which are copies that `state_dict` made."""
        for shard in self.shards.values():
            shard.matrix = None
            # An alias keeps its shape and its memory, whatever the user makes of the original.
            kept = shard.piece.tensor.detach() if keep_tensors else _NOTHING
            shard.piece = Piece(*shard.piece[:4], kept)

    def close(self) -> None:
        self.shards.clear()
        self.guide = None
        if self._pinned is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned)
            self._pinned = None

    def _engine(self, device: torch.device) -> Engine:
        if device not in self._engines:
            if device.type == "cpu":
                self._engines[device] = CpuEngine(torch.get_num_threads())
            else:
                from deltadeck.fingerprint.gpu import GpuEngine  # Needs Triton.

                self._engines[device] = GpuEngine(device)
        return self._engines[device]

    def _pin(self, arena: NDArray[np.uint8]) -> None:
        if self._pinned is None:
            portable = 1
            status = torch.cuda.cudart().cudaHostRegister(arena.ctypes.data, arena.size, portable)
            if int(status):
                raise StagingError(f"CUDA cannot pin the shared memory: {status}")
            self._pinned = arena.ctypes.data


_NOTHING = torch.empty(0)


def _gpus_first(devices: Iterable[torch.device]) -> Iterable[torch.device]:
    for device in sorted(devices, key=lambda device: device.type == "cpu"):
        if device.type == "cpu" and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # Kernels may be writing to host memory.
        yield device
