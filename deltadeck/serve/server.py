"""`deltadeck.EmbeddingServer`: lookups from a store's newest checkpoint."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from deltadeck.errors import ConfigError
from deltadeck.serve.cache.lookups import Default
from deltadeck.serve.replica import Replica
from deltadeck.serve.tensors import Rows, as_rows, device_ids, from_array, host_ids
from deltadeck.store.backends.uri import Uri
from deltadeck.store.format.records import Checkpoint
from deltadeck.units import parse_size

if TYPE_CHECKING:
    from deltadeck.serve.gpu.tier import GpuTier


class EmbeddingServer:
    """Serves the rows of a store's newest checkpoint, and follows the store. Thread-safe.

    Args:
        uri: A folder or `s3://bucket/prefix`.
        device: Where replies are put. By default the GPU, if there is one.
        gpu_cache: The most that cached rows take on a GPU, as "4Gi". Unused on a CPU.
        host_cache: The same in host memory.
        disk: A folder for the full copy, which then survives a restart. By default the copy is in
            temporary files.
        shared_cache: The URL of a Valkey or Redis that replicas share.
        tables: Names or glob patterns of the tensors to serve. By default all but optimizer state.
        default: The vector for an id out of range: a number, a vector, or a dict of those by table.
        async_above: At this hit rate or above, answer a lookup's misses with the default vector and
            fetch them in the background.
        poll: How often to look for a new checkpoint. With None, only `refresh` does.
    """

    def __init__(
        self,
        uri: Uri,
        *,
        device: str | int | torch.device | None = None,
        gpu_cache: str | int = "1Gi",
        host_cache: str | int = "1Gi",
        disk: str | os.PathLike[str] | None = None,
        shared_cache: str | None = None,
        tables: str | Sequence[str] | None = None,
        default: Default = None,
        async_above: float | None = None,
        poll: str | timedelta | None = "500ms",
    ) -> None:
        self.device, gpu_budget = _device(device), parse_size(gpu_cache, "gpu_cache")
        self._replica = replica = Replica(
            uri,
            host_cache=host_cache,
            disk=disk,
            shared_cache=shared_cache,
            tables=tables,
            default=default,
            async_above=async_above,
            poll=poll,
        )
        self.uri, self.stats, self._tiers = replica.uri, replica.stats, replica.tiers
        self._tiers.threads = torch.get_num_threads
        self._gpu: GpuTier | None = None
        try:
            self._gpu = self._gpu_tier(gpu_budget)
            replica.start()
        except BaseException:
            self.close()
            raise
        weakref.finalize(self, replica.stop)

    @property
    def step(self) -> int:
        """Of the checkpoint being served."""
        return self.checkpoint.step

    @property
    def checkpoint(self) -> Checkpoint:
        return self._tiers.current().checkpoint

    @property
    def tables(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor being served."""
        return {name: table.shape for name, table in self._tiers.current().tables.items()}

    def lookup(self, table: str, ids: Any) -> Rows:
        """The rows for a tensor, array or list of ids, as `weight[ids]`.

        The tensor has two more attributes: `step`, and `defaulted`, which marks the ids that got
        the default vector and is None if none did.
        """
        if self._gpu:
            return self.lookup_many({table: ids})[table]
        ids = host_ids(ids, table)
        with self._tiers.lock:
            return self._find(table, ids)

    def lookup_many(self, ids: Mapping[str, Any]) -> dict[str, Rows]:
        """As `lookup` for each table, all from one checkpoint. On a GPU it is one fused lookup."""
        if self._gpu:
            return self._gpu.lookup({n: device_ids(i, n, self.device) for n, i in ids.items()})
        wanted = {name: host_ids(given, name) for name, given in ids.items()}
        with self._tiers.lock:
            return {name: self._find(name, given) for name, given in wanted.items()}

    def weights(self, names: str | Iterable[str]) -> dict[str, Rows]:
        """Whole tensors, such as the dense weights, all from one checkpoint."""
        with self.pinned() as step:
            found = self._tiers.whole([names] if isinstance(names, str) else list(names))
        return {n: as_rows(from_array(a).to(self.device), None, step) for n, a in found.items()}

    @contextmanager
    def pinned(self) -> Iterator[int]:
        """Gives the step, and stays at it until the block ends. Keep the block short."""
        with self._tiers.gate.pin():
            yield self.step

    def refresh(self) -> int:
        """Move to the newest checkpoint and return its step. If that fails, the last one stays."""
        return self._replica.refresh()

    def close(self) -> None:
        self._replica.close()
        if self._gpu:
            self._gpu.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, table: str, ids: torch.Tensor) -> Rows:
        tiers, count = self._tiers, ids.numel()
        step, cache = tiers.current().checkpoint.step, tiers.host.of.get(table)
        # Python's overhead is most of a small lookup, so the common case takes one kernel call.
        if cache and count <= cache.few and tiers.direct:
            rows = from_array(np.empty((*ids.shape, *cache.row_shape), cache.dtype))
            misses = cache.serve(ids.data_ptr(), count, rows.data_ptr())
            if misses >= 0:
                answered = tiers.answered[table]
                answered.host += count - misses
                answered.disk += misses
                return as_rows(rows, None, step)
        found, marks = tiers.find(table, ids.numpy())
        return as_rows(from_array(found), None if marks is None else torch.from_numpy(marks), step)

    def _gpu_tier(self, budget: int) -> "GpuTier | None":
        if self.device.type == "cpu":
            return None
        from deltadeck.serve.gpu.tier import GpuTier  # Triton comes only with torch's CUDA builds.

        return GpuTier(self._tiers, self.device, budget)


def _device(given: str | int | torch.device | None) -> torch.device:
    count = torch.cuda.device_count()
    try:
        device = torch.device(("cuda" if count else "cpu") if given is None else given)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= count:
        raise ConfigError(f'device is {given!r}; write "cpu", or "cuda:N" for one of {count} GPUs')
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )
