"""Train pipelines read batches ahead, and a checkpoint must hold the data's position before them.

A pipeline is no part of the state, and neither the model nor the loader knows of it. So the one
method by which pipelines fetch a batch is wrapped, to note what each fetch does to the state.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import xxhash
from msgspec.structs import replace
from torchrec.distributed.train_pipeline import train_pipelines

from deltadeck.errors import StateError
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Dict, Node, Table
from deltadeck.train.integrations.torchrec.kernels import fused_kernels, reset_caches
from deltadeck.train.state import tree
from deltadeck.train.state.adapters import (
    Adapter,
    DictAdapter,
    GeneratorAdapter,
    LoaderAdapter,
    RngAdapter,
)

_COPIED_BYTES = 1 << 20
"""A larger tensor is taken to change only by being replaced."""
_UNSEEN = (
    "a train pipeline read batches before the Checkpointer was made, so the position of the data"
    " is not known; make the Checkpointer and call restore() before the first progress()"
)

Tensors = dict[str, torch.Tensor]


class _Fetch(NamedTuple):
    """One request of a pipeline for a batch."""

    got_batch: bool
    generators: Any
    """The state of the global generators before the fetch."""
    changes: dict[str, tuple[Node, Node]]
    """The state's members that the fetch changed, each before and after."""
    tensors: Tensors


class ReadAhead(RngAdapter):
    """Saves the global generators, and their state at each fetch that a resumed run repeats."""

    def __init__(self, adapters: Mapping[str, Adapter]) -> None:
        super().__init__(None)
        self._sources = {name: m for name, m in adapters.items() if _may_give_batches(m)}
        self._fetches: WeakKeyDictionary[Any, list[_Fetch]] = WeakKeyDictionary()
        self._replays: list[Any] = []
        self._restored = False

    def watch(self, on_step: Callable[..., None], hooks: ExitStack) -> None:
        _wrap_pipelines()
        _watchers.append(self)
        hooks.callback(_watchers.remove, self)

    def save(self) -> Any:
        ahead = [fetch.generators for fetch in self._untrained() if fetch.got_batch]
        return {**super().save(), "ahead": ahead + self._replays}

    def load(self, value: Any) -> None:
        for pipeline in self._fetches:
            _discard_batches(pipeline)
        self._fetches.clear()
        self._replays, self._restored = value.get("ahead", []), True
        super().load(value)

    def amend(self, values: dict[str, Any]) -> None:
        """Take the fetches of batches that are not trained yet out of the saved values."""
        for fetch in reversed(self._untrained()):
            for name, (before, after) in fetch.changes.items():
                tensors = dict(fetch.tensors)
                if not isinstance(self._sources[name], LoaderAdapter):
                    before = _undo(_freeze(values[name], name, tensors), before, after)
                values[name] = _thaw(before, tensors)

    def fetch(self, pipeline: Any, next_batch: Callable[[], Any]) -> Any:
        """Get a pipeline its next batch, and note what that changed."""
        if pipeline not in self._fetches and self._restored and _in_flight(pipeline):
            raise StateError(_UNSEEN)
        fetches = _since_last_trained(self._fetches.get(pipeline, []), _in_flight(pipeline))
        tensors: Tensors = {}
        before, generators = self._positions(tensors), super().save()
        if self._replays and pipeline._model.training:
            present, generators = generators, self._replays.pop(0)
            super().load(generators)
            batch = next_batch()
            super().load(present)
        else:
            batch = next_batch()
        after = self._positions(tensors)
        changes = {n: (before[n], after[n]) for n in before if before[n] != after[n]}
        if batch is not None or _in_flight(pipeline):  # Else the program has seen the data end.
            fetches.append(_Fetch(batch is not None, generators, changes, tensors))
        else:
            fetches.clear()
        self._fetches[pipeline] = fetches
        return batch

    def refuse(self, pipeline: Any, next_batch: Callable[[], Any]) -> Any:
        """Fetch for a pipeline that cannot tell which batches are trained, if no member changes."""
        before, batch = self._positions({}), next_batch()
        for name, position in self._positions({}).items():
            if position != before[name]:
                raise StateError(
                    f'a {type(pipeline).__name__} reads "{name}" ahead, so a resumed run would skip'
                    " batches; leave it out of the state, and derive its position from the step"
                )
        return batch

    def _positions(self, tensors: Tensors) -> dict[str, Node]:
        return {name: _freeze(_position(m), name, tensors) for name, m in self._sources.items()}

    def _untrained(self) -> list[_Fetch]:
        untrained = []
        for pipeline, fetches in self._fetches.items():
            own = _since_last_trained(fetches, _in_flight(pipeline))
            if sum(f.got_batch for f in own) < _in_flight(pipeline) and any(f.changes for f in own):
                raise StateError(_UNSEEN)
            untrained += own
        return untrained


_watchers: list[ReadAhead] = []


@cache
def _wrap_pipelines() -> None:
    def watched(method: Callable[..., Any], watch: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def next_batch(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
            call = partial(method, pipeline, *args, **kwargs)
            for watcher in _watchers:
                call = partial(watch, watcher, pipeline, call)
            return call()

        return next_batch

    for kind, watch in (
        (train_pipelines.TrainPipelineBase, ReadAhead.fetch),
        (train_pipelines.TrainPipelineSparseDist, ReadAhead.fetch),
        (train_pipelines.StagedTrainPipeline, ReadAhead.refuse),
    ):
        kind._next_batch = watched(kind._next_batch, watch)


def _in_flight(pipeline: Any) -> int:
    if isinstance(pipeline, train_pipelines.TrainPipelineBase):
        return pipeline._cur_batch is not None
    # TorchRec 1.6's prefetching pipeline keeps its batches in these, and not in the queue.
    apart = (getattr(pipeline, name, None) for name in ("_batch_i", "_batch_ip1"))
    return len(pipeline.batches) or sum(batch is not None for batch in apart)


def _discard_batches(pipeline: Any) -> None:
    if isinstance(pipeline, train_pipelines.TrainPipelineBase):
        pipeline._cur_batch, pipeline._connected, pipeline._data_iter_stopped = None, False, False
    else:
        pipeline.reset()
    # The model may have been excluded from the restore, so its caches may hold trained rows.
    for kernel in fused_kernels(pipeline._model):
        kernel.flush()
    reset_caches(pipeline._model)


def _since_last_trained(fetches: list[_Fetch], in_flight: int) -> list[_Fetch]:
    batches = [number for number, fetch in enumerate(fetches) if fetch.got_batch]
    return fetches[batches[-in_flight - 1] + 1 :] if len(batches) > in_flight else fetches


def _may_give_batches(adapter: Adapter) -> bool:
    bystanders = torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler
    kinds = Adapter, DictAdapter, GeneratorAdapter, LoaderAdapter
    return type(adapter) in kinds and not isinstance(adapter.target, bystanders)


def _position(adapter: Adapter) -> Any:
    if isinstance(adapter, LoaderAdapter) and adapter.target._iterator is None:
        return adapter.target.next_iter_state or {}  # Asking would start an iterator.
    return adapter.save()


def _freeze(value: Any, name: str, tensors: Tensors) -> Node:
    """Copy a value into a tree that later changes leave alone, and that compares by content."""

    def table(tensor: torch.Tensor, _: nodes.Path) -> Table:
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.nbytes <= _COPIED_BYTES:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
            content = xxhash.xxh3_128_intdigest(tensor.view(-1).view(torch.uint8).numpy().data)
        else:
            content = tensor.data_ptr() if type(tensor) is torch.Tensor else id(tensor)
        key = f"{tensor.dtype} {tensor.size()} {content}"
        tensors[key] = tensor
        return Table(key)

    return tree.flatten(value, (name,), table)


def _thaw(node: Node, tensors: Tensors) -> Any:
    # A copy each, or equal tensors would be stored as tied ones.
    return tree.unflatten(node, lambda table: _own(tensors[table.name]))


def _own(tensor: torch.Tensor) -> torch.Tensor:
    small = type(tensor) is torch.Tensor and tensor.nbytes <= _COPIED_BYTES
    return tensor.clone() if small else tensor


def _undo(now: Node, before: Node, after: Node) -> Node:
    """Take back only what a fetch changed: the same object may also count steps or losses."""
    if before == after:
        return now
    if not (isinstance(now, Dict) and isinstance(before, Dict) and isinstance(after, Dict)):
        return before
    if not now.keys == before.keys == after.keys:
        return before
    return replace(now, values=list(map(_undo, now.values, before.values, after.values)))
