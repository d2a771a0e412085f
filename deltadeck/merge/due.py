"""When a merge is worth starting. The sidecar decides this, since the operator cannot."""

from collections.abc import Sequence

from deltadeck.merge.planner import Bound, over_bound
from deltadeck.store.format import layers
from deltadeck.store.format.records import Shard

MAX_FRESH_CHECKPOINTS = 16
"""Even with nothing to fold, merges must apply retention and keep the catalog short."""


def layer_sizes(shard: Shard) -> list[int]:
    return [layers.stored_size(shard.box, layer) for layer in layers.deltas(shard)]


def merge_due(shards: Sequence[Shard], fresh: int) -> bool:
    """Whether the whole model is over the bound: one small table is not worth a Job."""
    if fresh >= MAX_FRESH_CHECKPOINTS:
        return True
    model = sum(shard.box.size for shard in shards)
    deltas = sum(sum(layer_sizes(shard)) for shard in shards)
    return fresh > 0 and deltas > 0 and over_bound(model, [deltas], Bound())
