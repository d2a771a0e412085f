"""A merge's plan as it is stored: folds cut into ranges, and ranges dealt into tasks.

The first pod to publish a plan fixes it for all, and for any rerun, until the next ledger.
"""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
from more_itertools import constrained_batches
from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.merge import stacks
from deltadeck.merge.due import layer_sizes
from deltadeck.merge.planner import Bound, Fold, over_bound, plan_merge
from deltadeck.store.backends.interface import Store
from deltadeck.store.format import keys, layers
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Chunk, Count, Manifest, Shard

TASK_BYTES = 64 << 20


class Unit(msgspec.Struct, frozen=True, array_like=True):
    """Fold one range of one shard: its deltas from `since` on, together or into the base."""

    rank: Count
    shard: Count
    range: Count
    since: Point
    into_base: bool

    def shard_in(self, manifest: Manifest) -> Shard:
        return manifest.ranks[self.rank].shards[self.shard]


class Plan(msgspec.Struct, frozen=True):
    point: Point
    tasks: list[list[Unit]]


class Receipt(msgspec.Struct, frozen=True):
    """A finished task: the chunks that each of its units wrote."""

    outputs: list[list[Chunk]]


def folds(store: Store, manifest: Manifest, bound: Bound) -> Iterator[tuple[int, int, Fold]]:
    """The rank, number and fold of each shard that is over the bound."""
    for rank, state in enumerate(manifest.ranks):
        for number, shard in enumerate(state.shards):
            sizes = layer_sizes(shard)
            if sizes and over_bound(shard.box.size, sizes, bound):
                fold = plan_merge(stacks.measure(store, shard), bound)
                if fold:
                    yield rank, number, fold


def make_plan(store: Store, point: Point, manifest: Manifest, bound: Bound) -> Plan:
    weighed = []
    for rank, number, fold in folds(store, manifest, bound):
        shard = manifest.ranks[rank].shards[number]
        folded = layers.deltas(shard)[fold.first :]
        since = keys.point_of(folded[0][0].object)
        sizes: dict[int, int] = defaultdict(int)
        for layer in folded:
            for chunk in layer:
                sizes[chunk.start // shard.box.range_rows] += chunk.size(shard.box.width)
        for index, size in sorted(sizes.items()):
            whole = shard.box.range(index).size
            weight = whole if fold.into_base else min(size, whole)
            weighed.append((Unit(rank, number, index, since, fold.into_base), weight))
    batches = constrained_batches(weighed, TASK_BYTES, get_len=lambda item: item[1])
    return Plan(point, [[unit for unit, _ in batch] for batch in batches])


def fits(plan: Plan, manifest: Manifest) -> bool:
    """Whether every unit of a stored plan names a range that the checkpoint has."""
    try:
        return all(u.range < u.shard_in(manifest).box.ranges for task in plan.tasks for u in task)
    except IndexError:
        return False


def merged_manifest(manifest: Manifest, plan: Plan, receipts: list[Receipt]) -> Manifest:
    """The same checkpoint, with each fold's output in place of its input."""
    since: dict[tuple[int, int], Point] = {}
    outputs: dict[tuple[int, int], list[Chunk]] = defaultdict(list)
    for task, receipt in zip(plan.tasks, receipts, strict=True):
        if len(task) != len(receipt.outputs):
            raise Damaged("a merge's receipt does not match its plan")
        for unit, chunks in zip(task, receipt.outputs, strict=True):
            since[unit.rank, unit.shard] = unit.since
            outputs[unit.rank, unit.shard] += chunks
    ranks = [replace(state, shards=list(state.shards)) for state in manifest.ranks]
    for (rank, number), first in since.items():
        shard = ranks[rank].shards[number]
        kept = [c for c in shard.chunks if not c.sparse or keys.point_of(c.object) < first]
        written = sorted(outputs[rank, number], key=lambda chunk: (chunk.object, chunk.offset))
        ranks[rank].shards[number] = replace(shard, chunks=kept + written)
    return Manifest([layers.extend(None, state, "a merge's receipt") for state in ranks])
