"""One engine for each device that holds state, and the order in which the devices are read."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from deltadeck.errors import ConfigError, StateError
from deltadeck.fingerprint.cpu import CpuEngine
from deltadeck.fingerprint.gpu import pinning
from deltadeck.fingerprint.tracker import Copy, Engine, Rows
from deltadeck.train.state.adapters import Adapter, ModuleAdapter, OptimizerAdapter, TensorAdapter
from deltadeck.train.state.pieces import Piece, group_rows, pieces_of, table_heights
from deltadeck.train.state.snapshot import Snapshot

if TYPE_CHECKING:
    from deltadeck.fingerprint.gpu.engine import GpuEngine


def wait_for_gpus() -> None:
    """Wait for every stream of every GPU that this process uses. It opens no new context."""
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(index):  # type: ignore[attr-defined,unused-ignore]
                torch.cuda.synchronize(index)


class Engines:
    """An engine is made when its device is first named, by `prepare` or by a later shard."""

    def __init__(self) -> None:
        self._cpu = CpuEngine(torch.get_num_threads())
        self._gpus: dict[torch.device, GpuEngine] = {}
        self._arena: NDArray[np.uint8] | None = None
        self._pinned_on: torch.device | None = None

    @property
    def waited_seconds(self) -> float:
        """The time so far that scans have waited for kernels that training had queued."""
        return sum(engine.waited_seconds for engine in self._gpus.values())

    def follow_training(self) -> None:
        """Order what comes next on each GPU after the work that any stream has queued."""
        for engine in self._gpus.values():
            engine.follow_training()

    def prepare(self, adapters: Iterable[Adapter], arena: NDArray[np.uint8]) -> None:
        """Reserve the GPU memory that checkpoints will need, and compile and try the kernels."""
        if not torch.cuda.is_initialized():
            return
        pieces = [piece for piece in _expected_pieces(adapters) if not piece.tied_to]
        heights = table_heights(pieces)
        for device in {piece.tensor.device for piece in pieces if piece.tensor.is_cuda}:
            own = (piece for piece in pieces if piece.tensor.device == device)
            try:
                self._gpu(device).reserve((p.box, group_rows(p, heights), p.tensor) for p in own)
            except torch.OutOfMemoryError as error:
                raise ConfigError(
                    f"{device} has no room for the fingerprints (9 bytes a row) and the gather"
                    f" buffer (1/128 of its memory); make the model smaller. {error}"
                ) from error
            self._pin(arena, device)

    def of(self, device: torch.device) -> Engine:
        return self._cpu if device.type == "cpu" else self._gpu(device)

    def scan(self, shards: Mapping[torch.device, Sequence[Rows]]) -> None:
        """Scan shards. The caller has called `follow_training` since training last ran."""
        gpus = [device for device in shards if device.type != "cpu"]
        if shards and not gpus:
            wait_for_gpus()  # A `state_dict` may have started a copy into host memory.
        for device in _gpus_first(shards):
            self.of(device).scan(shards[device])

    def gather(
        self, copies: Mapping[torch.device, Sequence[Copy]], arena: NDArray[np.uint8]
    ) -> list[Callable[[], None]]:
        """Take rows. The arena holds them once the functions returned have been called."""
        downloads = []
        for device in _gpus_first(copies):
            if device.type != "cpu":
                self._pin(arena, device)
            downloads.append(self.of(device).gather(copies[device], arena))
        return [download for download in downloads if download]

    def unpin(self) -> None:
        """Let the arena change its size. The next gather pins it again."""
        if self._pinned_on and self._arena is not None:
            pinning.unpin(self._arena.ctypes.data, self._pinned_on)
        self._arena = self._pinned_on = None

    def close(self) -> None:
        self.unpin()
        self._gpus.clear()

    def _gpu(self, device: torch.device) -> "GpuEngine":
        if device not in self._gpus:
            try:
                from deltadeck.fingerprint.gpu.trial import tried_engine
            except ImportError as error:
                raise ConfigError(f"state on {device} needs Triton: {error}") from error
            self._gpus[device] = tried_engine(device)
            self._gpus[device].follow_training()  # A capture may have begun without this engine.
        return self._gpus[device]

    def _pin(self, arena: NDArray[np.uint8], device: torch.device) -> None:
        if self._arena is None:
            pinned = pinning.pin(arena.ctypes.data, arena.size, device, "the shared memory")
            self._arena, self._pinned_on = arena, device if pinned else None


def _gpus_first(devices: Iterable[torch.device]) -> list[torch.device]:
    """A GPU's scan waits for its stream, whose kernels may be writing to host memory."""
    return sorted(devices, key=lambda device: device.type == "cpu")


def _expected_pieces(adapters: Iterable[Adapter]) -> Iterator[Piece]:
    """The shards of the state, with those that an optimizer will make at its first step."""
    for adapter in adapters:
        if not isinstance(adapter, ModuleAdapter | OptimizerAdapter | TensorAdapter):
            continue
        with suppress(StateError):  # A lazy module has no tensors yet. A checkpoint reports others.
            yield from Snapshot({"state": adapter.peek()}).all_pieces()
            if isinstance(adapter.target, torch.optim.Optimizer):
                for optimizer in _plain_optimizers(adapter.target):
                    yield from _future_state(optimizer)


def _plain_optimizers(optimizer: torch.optim.Optimizer) -> Iterable[torch.optim.Optimizer]:
    """Those within TorchRec's wrappers. Its fused optimizers have their state from the start."""
    if "torchrec" not in sys.modules:
        return [optimizer]
    from deltadeck.train.integrations.torchrec.optimizers import is_plain, parts

    return filter(is_plain, parts(optimizer))


def _future_state(optimizer: torch.optim.Optimizer) -> Iterator[Piece]:
    """A guess for an optimizer that has not stepped yet: all but SGD are taken to be like Adam."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, torch.optim.SGD):
            tensors = int(bool(group["momentum"]))
        else:
            tensors = 2 + bool(group.get("amsgrad"))
        for parameter in group["params"]:
            if parameter.requires_grad and not optimizer.state.get(parameter):
                yield from pieces_of(parameter, "state") * tensors
