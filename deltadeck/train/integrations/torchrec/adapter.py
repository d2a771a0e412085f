"""Finds TorchRec's objects in a state, and adds what their state dicts leave out."""

from collections.abc import Iterator

from torch import nn
from torchrec.distributed.types import ShardedModule
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from deltadeck.store.format.nodes import HIDDEN, RNG
from deltadeck.train.integrations.torchrec.collisions import CollisionHistory, collision_modules
from deltadeck.train.integrations.torchrec.kernels import all_modules
from deltadeck.train.integrations.torchrec.models import TorchRecModel
from deltadeck.train.integrations.torchrec.optimizers import (
    Keyed,
    Options,
    is_plain,
    kernel_of,
    parts,
)
from deltadeck.train.integrations.torchrec.pipelines import ReadAhead
from deltadeck.train.state.adapters import Adapter, ModuleAdapter, OptimizerAdapter
from deltadeck.train.state.parameter_names import FUSED


def adapt(adapters: dict[str, Adapter]) -> dict[str, Adapter]:
    optimizers = [m.target for m in adapters.values() if isinstance(m, OptimizerAdapter)]
    given = [part for optimizer in optimizers for part in parts(optimizer)]
    saved_kernels = {kernel_of(part) for part in given}
    steps_in_backward = not any(map(is_plain, given))

    def keyed(name: str, optimizer: KeyedOptimizer) -> Iterator[tuple[str, Adapter]]:
        yield name, Keyed(optimizer, steps_in_backward)
        yield f"{name}{HIDDEN}options", Options(optimizer)

    def model(name: str, adapter: Adapter) -> Iterator[tuple[str, Adapter]]:
        module = adapter.target
        sharded = any(isinstance(m, ShardedModule) for m in all_modules(module))
        managed = collision_modules(module)
        yield name, TorchRecModel(module, sharded) if sharded or managed else adapter
        if managed:
            yield f"{name}{HIDDEN}collisions", CollisionHistory(module)
        # A fused optimizer trains whether or not the program ever asks for it.
        unsaved = [
            (path, fused)
            for path, fused in _fused_optimizers(module, "")
            if {kernel_of(part) for part in parts(fused)} - saved_kernels - {None}
        ]
        if unsaved:
            yield from keyed(name + FUSED, CombinedOptimizer(unsaved))

    adapted: dict[str, Adapter] = {}
    for name, adapter in adapters.items():
        if isinstance(adapter.target, KeyedOptimizer):
            adapted.update(keyed(name, adapter.target))
        elif isinstance(adapter, ModuleAdapter):
            adapted.update(model(name, adapter))
        else:
            adapted[name] = adapter
    adapted[RNG] = ReadAhead(adapters)
    return adapted


def _fused_optimizers(module: nn.Module, path: str) -> Iterator[tuple[str, KeyedOptimizer]]:
    if isinstance(module, FusedOptimizerModule):
        yield path, module.fused_optimizer
    else:
        for name, child in module.named_children():
            yield from _fused_optimizers(child, f"{path}.{name}".lstrip("."))
