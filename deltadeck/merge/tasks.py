"""A merge's plan as it is stored: folds cut into ranges, and ranges dealt into tasks.

The first pod to publish a plan fixes it for all, and for any rerun, until the next merge.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
from more_itertools import constrained_batches
from msgspec.structs import replace

from deltadeck.errors import Damaged
from deltadeck.merge.planner import Bound, Fold, over_bound, plan_merge
from deltadeck.merge.stacks import Stacks
from deltadeck.store.backends.interface import Store
from deltadeck.store.catalog.indexes import Chain, IndexReader, in_parallel
from deltadeck.store.format import keys, layers
from deltadeck.store.format.keys import Point
from deltadeck.store.format.records import Checkpoint, Chunk, Count, Shard

TASK_BYTES = 64 << 20
RANK_THREADS = 4
"""How many ranks' indexes a merge works on at once."""


class Unit(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Fold one range of one shard: its deltas from `since` on, together or into the base."""

    shard: Count
    range: Count
    since: Point
    into_base: bool


class Task(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Some units of one rank, so that doing them takes only that rank's index."""

    rank: Count
    units: Annotated[list[Unit], msgspec.Meta(min_length=1)]


class Plan(msgspec.Struct, frozen=True):
    point: Point
    tasks: list[Task]


class Receipt(msgspec.Struct, frozen=True):
    """A finished task: the chunks that each of its units wrote."""

    outputs: list[list[Chunk]]


class BadPlan(Damaged):
    """A stored plan, or what was done of it, is of no use. The merge starts over."""


def folds(
    store: Store, checkpoint: Checkpoint, bound: Bound
) -> Iterator[tuple[int, list[Shard], dict[int, Fold]]]:
    """Each rank, its shards, and by their numbers the folds of those that are over the bound."""
    reader, stacks = IndexReader(store), Stacks(store)

    def plan(rank: int) -> tuple[int, list[Shard], dict[int, Fold]]:
        shards, found = Chain(reader, rank).at(checkpoint).shards, {}
        for number, shard in enumerate(shards):
            sizes = [layers.stored_size(shard.box, layer) for layer in layers.deltas(shard)]
            over = sizes and over_bound(shard.box.size, sizes, bound)
            if over and (fold := plan_merge(stacks.measure(shard), bound)):
                found[number] = fold
        return rank, shards, found

    return in_parallel(RANK_THREADS, plan, range(checkpoint.ranks))


def make_plan(store: Store, checkpoint: Checkpoint, bound: Bound) -> Plan:
    tasks = []
    for rank, shards, found in folds(store, checkpoint, bound):
        weighed = (unit for n, fold in found.items() for unit in _units(n, shards[n], fold))
        batches = constrained_batches(weighed, TASK_BYTES, get_len=lambda item: item[1])
        tasks += [Task(rank, [unit for unit, _ in batch]) for batch in batches]
    return Plan(checkpoint.point, tasks)


def check(task: Task, shards: Sequence[Shard]) -> None:
    for unit in task.units:
        if unit.shard >= len(shards) or unit.range >= shards[unit.shard].box.ranges:
            raise BadPlan("a merge's plan names a range that the checkpoint does not have")


def folded(shards: Sequence[Shard], done: Iterable[tuple[Task, Receipt]]) -> list[Shard]:
    """A rank's shards, with each fold's output in place of its input."""
    since: dict[int, dict[int, Point]] = defaultdict(dict)
    outputs: dict[int, list[Chunk]] = defaultdict(list)
    for task, receipt in done:
        check(task, shards)
        if len(task.units) != len(receipt.outputs):
            raise BadPlan("a merge's receipt does not match its plan")
        for unit, chunks in zip(task.units, receipt.outputs, strict=True):
            since[unit.shard][unit.range] = unit.since
            outputs[unit.shard] += chunks
    result = list(shards)
    for number, ranges in since.items():
        shard = shards[number]
        kept = [chunk for chunk in shard.chunks if not _is_folded(chunk, shard, ranges)]
        written = sorted(outputs[number], key=lambda chunk: (chunk.object, chunk.offset))
        result[number] = layers.lay_on(
            None, replace(shard, chunks=kept + written), "a merge's receipt"
        )
    return result


def _is_folded(chunk: Chunk, shard: Shard, since: dict[int, Point]) -> bool:
    first = since.get(chunk.start // shard.box.range_rows) if chunk.sparse else None
    return first is not None and keys.point_of(chunk.object) >= first


def _units(number: int, shard: Shard, fold: Fold) -> Iterator[tuple[Unit, int]]:
    """A fold's units, each with the bytes that it holds in memory."""
    deltas = layers.deltas(shard)[fold.first :]
    since = keys.point_of(deltas[0][0].object)
    sizes: dict[int, int] = defaultdict(int)
    for layer in deltas:
        for chunk in layer:
            sizes[chunk.start // shard.box.range_rows] += chunk.size(shard.box.width)
    for index, size in sorted(sizes.items()):
        whole = shard.box.range(index).size
        yield (
            Unit(number, index, since, fold.into_base),
            whole if fold.into_base else min(size, whole),
        )
