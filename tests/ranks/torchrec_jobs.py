"""Small TorchRec jobs. A table is named after the way in which it is sharded."""

from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, ShardingEnv, TrainPipelineSparseDist
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from tests.ranks.jobs import Job

CPU = torch.device("cpu")
ROWS, WIDTH, BATCH = 3000, 16, 4
SHARDINGS = ("table_wise", "row_wise", "column_wise", "data_parallel")


def _sharding(kind, column_shards):
    count, fused = dist.get_world_size(), {"compute_kernel": "fused"}
    return {
        "table_wise": plans.table_wise(count - 1, **fused),
        "row_wise": plans.row_wise(**fused),
        "column_wise": plans.column_wise([n % count for n in range(column_shards)], **fused),
        "data_parallel": plans.data_parallel(),
    }[kind]


class Model(nn.Module):
    def __init__(self, names, bags, sequences=None):
        super().__init__()
        self.names, self.bags, self.sequences = names, bags, sequences
        self.top = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH * len(names), 1))

    def forward(self, batch):
        pooled = self.bags(batch.sparse_features)
        pooled = pooled[0] if isinstance(pooled, tuple) else pooled
        loss = (self.top(pooled.values()) - batch.dense_features).square().mean()
        if self.sequences:
            found = self.sequences(batch.sparse_features)
            for name in self.names:
                loss = loss + found[name].values().square().mean()
        return loss, batch.labels


def batch_of(names, numbers, ids=ROWS):
    """Bags of up to three ids, drawn from the global generator."""
    lengths = torch.randint(4, (len(names) * len(numbers),))
    values = torch.randint(ids, (int(lengths.sum()),))
    features = torchrec.KeyedJaggedTensor(list(names), values, lengths=lengths)
    return Batch(torch.randn(len(numbers), 1), features, torch.tensor(numbers))


def _tables(collection, config, names, rows):
    configs = [config(rows, WIDTH, name, feature_names=[name]) for name in names]
    return collection(configs, device=torch.device("meta"))


def _job(module, sharders, shardings, env=None, dense_optimizer=torch.optim.Adam):
    plan = {
        path: plans.construct_module_sharding_plan(
            getattr(module, path), shardings[path], sharder, device_type="cpu"
        )
        for path, sharder in sharders.items()
    }
    model = DistributedModelParallel(module, env, CPU, ShardingPlan(plan), list(sharders.values()))
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    keyed = KeyedOptimizerWrapper(dense, dense_optimizer)
    return model, CombinedOptimizer([model.fused_optimizer, keyed])


def _stepper(model, optimizer, ids):
    def train():
        optimizer.zero_grad()
        model(batch_of(model.module.names, range(BATCH), ids))[0].backward()
        optimizer.step()

    return train


def tables(
    fused="EXACT_ADAGRAD",
    names=SHARDINGS,
    plan=None,
    columns=2,
    rows=ROWS,
    dtensors=False,
    dense=torch.optim.Adam,
):
    """Pooled and sequence tables, sharded as they are named unless `plan` says otherwise."""
    torch.manual_seed(dist.get_rank())
    options = {"optimizer": EmbOptimType[fused], "learning_rate": 0.1}
    module = Model(
        names,
        _tables(torchrec.EmbeddingBagCollection, torchrec.EmbeddingBagConfig, names, rows),
        _tables(torchrec.EmbeddingCollection, torchrec.EmbeddingConfig, names, rows),
    )
    sharders = {
        "bags": EmbeddingBagCollectionSharder(fused_params=dict(options)),
        "sequences": EmbeddingCollectionSharder(fused_params=dict(options)),
    }
    kinds = {name: (plan or {}).get(name, name) for name in names}
    shardings = {
        "bags": {name: _sharding(kind, columns) for name, kind in kinds.items()},
        # On a CPU, TorchRec has no kernel for a data-parallel table of sequences.
        "sequences": {
            name: _sharding(kind.replace("data_parallel", "table_wise"), columns)
            for name, kind in kinds.items()
        },
    }
    env = ShardingEnv(dist.get_world_size(), dist.get_rank(), dist.group.WORLD, dtensors)
    model, optimizer = _job(module, sharders, shardings, env, dense)
    return Job({"model": model, "optimizer": optimizer}, _stepper(model, optimizer, rows))


def dtensor_tables():
    return tables(dtensors=True)


def scheduled():
    """Learning rates that change, which no KeyedOptimizer has in its state dict."""
    model, combined = tables("EXACT_SGD").state.values()
    fused, (_, dense) = model.fused_optimizer, combined.optimizers[1]
    warm = WarmupOptimizer(CombinedOptimizer([dense]), [WarmupStage(WarmupPolicy.LINEAR, 20, 0.1)])
    optimizer = CombinedOptimizer([fused, warm])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(fused, 0.9)
    step = _stepper(model, optimizer, ROWS)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return Job(state, lambda: (step(), scheduler.step()))


def pipelined(kind=TrainPipelineSparseDist):
    """Shuffled epochs of five batches. A step returns the numbers of the samples in its batch."""
    state = tables("EXACT_ROWWISE_ADAGRAD").state
    collate = partial(batch_of, SHARDINGS)
    loader = StatefulDataLoader(np.arange(5 * BATCH), BATCH, shuffle=True, collate_fn=collate)
    pipeline = kind(state["model"], state["optimizer"], CPU)

    def epochs():
        while True:
            yield from loader

    batches = epochs()
    return Job({**state, "data": loader}, lambda: pipeline.progress(batches).tolist())


def managed_collisions(rows=24, ids=100, hash_size=2**63 - 1):
    """By default far more ids than rows, and an eviction at every fourth step."""
    torch.manual_seed(dist.get_rank())
    names = ["row_wise"]
    bags = _tables(torchrec.EmbeddingBagCollection, torchrec.EmbeddingBagConfig, names, rows)
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    mapping = mc_modules.MCHManagedCollisionModule(rows, CPU, policy, 4, hash_size)
    collisions = mc_modules.ManagedCollisionCollection(
        {"row_wise": mapping}, bags.embedding_bag_configs()
    )
    module = Model(names, ManagedCollisionEmbeddingBagCollection(bags, collisions))
    options = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    sharder = ManagedCollisionEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(options))
    shardings = {"bags": {"row_wise": _sharding("row_wise", 0)}}
    model, optimizer = _job(module, {"bags": sharder}, shardings)
    [(kernel, _)] = model.module.bags._table_to_tbe_and_index.values()

    def reset_momentum(pruned_indices, **_):  # FBGEMM has this operator only for CUDA.
        kernel.split_optimizer_states()[0][0][pruned_indices] = 0

    kernel.reset_embedding_weight_momentum = reset_momentum
    return Job({"model": model, "optimizer": optimizer}, _stepper(model, optimizer, ids))
