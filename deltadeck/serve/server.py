"""`deltadeck.EmbeddingServer`: lookups from one of a store's checkpoints."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self

import torch

from deltadeck.errors import ConfigError
from deltadeck.serve.cache import lookups
from deltadeck.serve.cache.lookups import Default
from deltadeck.serve.cache.tiers import Tiers
from deltadeck.serve.cache.view import View
from deltadeck.serve.keys import Keys
from deltadeck.serve.pooling import Pooling, pool_gathered
from deltadeck.serve.quick import quick_lookup
from deltadeck.serve.replica import Replica
from deltadeck.serve.tensors import (
    ServedTensor,
    as_served,
    from_array,
    id_array,
    id_tensor,
    upload,
)
from deltadeck.store.backends.uri import Uri
from deltadeck.store.format.records import Checkpoint
from deltadeck.units import parse_size

if TYPE_CHECKING:
    from deltadeck.serve.gpu.tier import GpuTier


class EmbeddingServer:
    """Serves the rows of one of a store's checkpoints, and follows the store. Thread-safe.

    Args:
        uri: A folder or `s3://bucket/prefix`.
        step: A kept step to stay on, or a tag to follow. By default it follows the newest
            checkpoint in which no served tensor has gone NaN or infinite.
        keys: For each table that is looked up by raw id, the tensor that holds its rows' ids.
            "auto" finds those of TorchRec's managed-collision tables.
        device: Where replies are put. By default the GPU, if there is one.
        gpu_cache: The most that cached rows take on a GPU, as "4Gi". Unused on a CPU.
        host_cache: The same in host memory.
        disk: A folder for the full copy, which then survives a restart. By default the copy is in
            temporary files.
        shared_cache: The URL of a Valkey or Redis that replicas share.
        tables: Names or glob patterns of the tensors to serve. By default all but optimizer state.
        default: The vector for an id with no row: a number, a vector, or a dict of those by table.
        async_above: At this hit rate or above, answer a lookup's misses with the default vector and
            fetch them in the background.
        poll: How often to look for a new checkpoint. With None, only `refresh` does.
    """

    def __init__(
        self,
        uri: Uri,
        *,
        step: int | str | None = None,
        keys: Keys = None,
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
        self._tiers = tiers = Tiers(shared_cache, default, async_above)
        tiers.threads = torch.get_num_threads
        self._replica = replica = Replica(
            uri,
            tiers,
            step=step,
            keys=keys,
            tables=tables,
            host_cache=host_cache,
            disk=disk,
            poll=poll,
        )
        self.uri, self.stats = replica.uri, replica.stats
        try:
            self._gpu = replica.publisher.gpu = self._gpu_tier(gpu_budget)
            replica.start()
        except BaseException:
            self.close()
            raise
        weakref.finalize(self, replica.stop)

    @property
    def step(self) -> int:
        """The step of the checkpoint being served."""
        return self._tiers.current().step

    @property
    def checkpoint(self) -> Checkpoint:
        return self._tiers.current().checkpoint

    @property
    def tables(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor being served."""
        return {name: table.shape for name, table in self._tiers.current().tables.items()}

    def lookup(
        self,
        table: str,
        ids: Any,
        offsets: Any = None,
        *,
        pooling: str | None = None,
        weights: Any = None,
        include_last_offset: bool = False,
        by_row: bool = False,
    ) -> ServedTensor:
        """The rows for a tensor, array or list of ids, as `weight[ids]`.

        With `offsets` or `pooling` ("sum" or "mean") it is as `embedding_bag`, whose
        `per_sample_weights` are `weights`. With `by_row`, the ids are row numbers even for a table
        with keys. The tensor has two more attributes: `step`, and `defaulted`, which marks the ids
        that got the default vector and is None if none did.
        """
        tiers, closed = self._tiers, include_last_offset
        if self._gpu:
            if offsets is None and pooling is None and weights is None:
                rows = tiers.read(self._gpu.quick_lookup, table, ids, by_row)
                if rows is not None:
                    return rows
            given = ({table: part} for part in (ids, offsets, pooling, weights))
            return tiers.read(self._find_many, *given, closed, by_row)[table]
        if weights is None:
            rows = tiers.read(quick_lookup, tiers, table, ids, offsets, pooling, closed, by_row)
            if rows is not None:
                return rows
        return tiers.read(
            self._find, table, ids, Pooling(offsets, pooling, weights, closed), by_row
        )

    def lookup_many(
        self,
        ids: Mapping[str, Any],
        offsets: Mapping[str, Any] | None = None,
        *,
        pooling: str | Mapping[str, str] | None = None,
        weights: Mapping[str, Any] | None = None,
        include_last_offset: bool = False,
        by_row: bool = False,
    ) -> dict[str, ServedTensor]:
        """As `lookup` for each table, all from one checkpoint. On a GPU it is one fused lookup."""
        modes = pooling if isinstance(pooling, Mapping) else dict.fromkeys(ids, pooling)
        given = offsets or {}, modes, weights or {}
        for name in (name for by_table in given for name in by_table if name not in ids):
            raise lookups.BadLookup(f"{name!r:.200} is to be pooled, but has no ids")
        return self._tiers.read(self._find_many, ids, *given, include_last_offset, by_row)

    def weights(self, names: str | Iterable[str]) -> dict[str, ServedTensor]:
        """Whole tensors, such as the dense weights, all from one checkpoint."""

        def copy(view: View) -> dict[str, ServedTensor]:
            return {
                name: as_served(upload(from_array(view.whole(name)), self.device), None, view.step)
                for name in ([names] if isinstance(names, str) else names)
            }

        return self._tiers.read(copy)

    @contextmanager
    def pinned(self) -> Iterator[int]:
        """Gives the step, and stays at it until the block ends. Keep the block short."""
        with self._tiers.gate.pin():
            yield self.step

    def refresh(self) -> int:
        """Move to the chosen checkpoint and return its step. If that fails, the last one stays."""
        return self._replica.refresh()

    def close(self) -> None:
        self._replica.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, view: View, name: str, ids: Any, pooled: Pooling, by_row: bool) -> ServedTensor:
        ids = id_array(ids, name)
        rows, marks = self._tiers.find(view, name, ids, pooled.bags(name, ids), by_row)
        defaulted = None if marks is None else torch.from_numpy(marks)
        return as_served(from_array(rows), defaulted, view.step)

    def _find_many(
        self,
        view: View,
        ids: Mapping[str, Any],
        offsets: Mapping[str, Any],
        pooling: Mapping[str, Any],
        weights: Mapping[str, Any],
        closed: bool,
        by_row: bool,
    ) -> dict[str, ServedTensor]:
        served = {}
        if self._gpu:
            ids = {name: id_tensor(each, name) for name, each in ids.items()}
            found = self._gpu.lookup(view, ids, by_row)
        for name, each in ids.items():
            own, rows = (
                Pooling(offsets.get(name), pooling.get(name), weights.get(name), closed),
                None,
            )
            if self._gpu:
                gathered, marks = found[name]
                pooled = (
                    pool_gathered(view, name, each, gathered, own) if own.is_wanted() else gathered
                )
                rows = as_served(pooled, marks, view.step)
            elif own.weights is None:
                rows = quick_lookup(
                    view, self._tiers, name, each, own.offsets, own.mode, closed, by_row
                )
            served[name] = self._find(view, name, each, own, by_row) if rows is None else rows
        return served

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
