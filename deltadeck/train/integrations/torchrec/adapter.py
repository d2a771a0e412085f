"""Finds TorchRec's objects in a state, and adds what their state dicts leave out."""

from collections.abc import Iterator

from torch import nn
from torchrec.distributed.types import ShardedModule
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from deltadeck.store.format.nodes import HIDDEN, RNG
from deltadeck.train.integrations.torchrec.kernels import all_modules
from deltadeck.train.integrations.torchrec.models import (
    CollisionHistory,
    ShardedModel,
    collision_modules,
)
from deltadeck.train.integrations.torchrec.optimizers import (
    Keyed,
    Options,
    is_plain,
    kernel_of,
    parts,
)
from deltadeck.train.integrations.torchrec.pipelines import ReadAhead
from deltadeck.train.state.adapters import Member, ModuleMember, OptimizerMember


def adapt(members: dict[str, Member]) -> dict[str, Member]:
    optimizers = [m.thing for m in members.values() if isinstance(m, OptimizerMember)]
    given = [part for optimizer in optimizers for part in parts(optimizer)]
    saved_kernels = {kernel_of(part) for part in given}
    steps_in_backward = not any(map(is_plain, given))

    def keyed(name: str, optimizer: KeyedOptimizer) -> Iterator[tuple[str, Member]]:
        yield name, Keyed(optimizer, steps_in_backward)
        yield f"{name}{HIDDEN}options", Options(optimizer)

    def model(name: str, member: Member) -> Iterator[tuple[str, Member]]:
        module = member.thing
        sharded = any(isinstance(m, ShardedModule) for m in all_modules(module))
        yield name, ShardedModel(module) if sharded else member
        if collision_modules(module):
            yield f"{name}{HIDDEN}collisions", CollisionHistory(module)
        # A fused optimizer trains whether or not the program ever asks for it.
        unsaved = [
            (path, fused)
            for path, fused in _fused_optimizers(module, "")
            if {kernel_of(part) for part in parts(fused)} - saved_kernels - {None}
        ]
        if unsaved:
            yield from keyed(f"{name}{HIDDEN}fused", CombinedOptimizer(unsaved))

    adapted: dict[str, Member] = {}
    for name, member in members.items():
        if isinstance(member.thing, KeyedOptimizer):
            adapted.update(keyed(name, member.thing))
        elif isinstance(member, ModuleMember):
            adapted.update(model(name, member))
        else:
            adapted[name] = member
    adapted[RNG] = ReadAhead(members)
    return adapted


def _fused_optimizers(module: nn.Module, path: str) -> Iterator[tuple[str, KeyedOptimizer]]:
    if isinstance(module, FusedOptimizerModule):
        yield path, module.fused_optimizer
    else:
        for name, child in module.named_children():
            yield from _fused_optimizers(child, f"{path}.{name}".lstrip("."))
