"""TorchRec's DLRM, sharded over the ranks. Nothing here knows of DeltaDeck."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from clicks import COUNTS, FEATURES, ROWS
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

CPU = torch.device("cpu")
_DIMENSIONS = 16


def build(device: torch.device = CPU) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    # The order of a floating-point sum depends on how many threads share it.
    torch.set_num_threads(1)
    torch.manual_seed(dist.get_rank())
    configs = [
        EmbeddingBagConfig(int(rows), _DIMENSIONS, feature, feature_names=[feature])
        for feature, rows in zip(FEATURES, ROWS, strict=True)
    ]
    tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
    dlrm = DLRMTrain(DLRM(tables, COUNTS, [64, _DIMENSIONS], [64, 1]))
    sharder = EmbeddingBagCollectionSharder(
        {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05}
    )
    shardings = {c.name: _sharding(number, c.num_embeddings) for number, c in enumerate(configs)}
    plan = plans.construct_module_sharding_plan(tables, shardings, sharder, device_type=device.type)
    model = DistributedModelParallel(
        dlrm,
        device=device,
        plan=ShardingPlan({"model.sparse_arch.embedding_bag_collection": plan}),
        sharders=[sharder],
    )
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adam(parameters, lr=0.003),
    )
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def _sharding(number: int, rows: int) -> plans.ParameterShardingGenerator:
    if rows < 1000:
        return plans.data_parallel()
    if rows < ROWS.max():
        return plans.table_wise(number % dist.get_world_size(), compute_kernel="fused")
    return plans.row_wise(compute_kernel="fused")


def digest(model: DistributedModelParallel, optimizer: CombinedOptimizer) -> str:
    """A SHA-256 of all weights and optimizer state, however they are sharded. It is collective."""
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, dict(_local_rows(state, "")))
    rows = {key: data for own in everyones for key, data in own.items()}
    return hashlib.sha256(b"".join(rows[key] for key in sorted(rows))).hexdigest()


def _local_rows(value: Any, name: str) -> Iterator[tuple[tuple[str, int], bytes]]:
    """This rank's bytes, each run of them under its tensor's name and its first row."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _local_rows(item, f"{name}.{key}")
    elif isinstance(value, ShardedTensor):
        for shard in value.local_shards():
            yield (name, shard.metadata.shard_offsets[0]), shard.tensor.cpu().numpy().tobytes()
    else:
        yield (name, 0), value.detach().cpu().numpy().tobytes()
