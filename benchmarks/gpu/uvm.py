"""A table in UVM behind a small cache, rolled back in mid-run under the prefetching pipeline.

A CPU has no such cache, so there the table is a plain fused one.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.streamable import Pipelineable

import deltadeck

ROWS, BATCH_SIZE = 20_000, 256


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking=non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)


class Batches:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        generator = torch.Generator().manual_seed(self.position)
        ids = torch.randint(ROWS, (BATCH_SIZE,), generator=generator)
        return Batch(KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = EmbeddingBagConfig(ROWS, 32, "goods", feature_names=["item"])
        self.tables = EmbeddingBagCollection([config], device=torch.device("meta"))

    def forward(self, batch):
        loss = (self.tables(batch.features).values() - 1).square().sum()
        return loss, loss.detach()


def build(device):
    options = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    kernel = "fused"
    if device.type == "cuda":
        options |= {"cache_load_factor": 0.1, "prefetch_pipeline": True}
        kernel = "fused_uvm_caching"
    model, sharder = Model(), EmbeddingBagCollectionSharder(options)
    shardings = {"goods": plans.table_wise(0, compute_kernel=kernel)}
    plan = plans.construct_module_sharding_plan(
        model.tables, shardings, sharder, local_size=1, world_size=1, device_type=device.type
    )
    return DistributedModelParallel(
        model, device=device, plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )


def run(device, folder):
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for track in ("scan", "lookups"):
            roll_back(device, folder / track, track)
            print(f'track="{track}": the steps after a rollback repeat, bit for bit')
    finally:
        dist.destroy_process_group()


def roll_back(device, uri, track):
    model, batches = build(device), Batches()
    pipeline = PrefetchTrainPipelineSparseDist(model, model.fused_optimizer, device)
    state = {"model": model, "optimizer": model.fused_optimizer, "data": batches}

    def train(steps):
        losses = []
        for _ in range(steps):
            losses.append(float(pipeline.progress(batches)))
            ckpt.step()
        (table,) = model.state_dict().values()
        return losses, table.local_shards()[0].tensor.cpu().numpy().tobytes()

    with deltadeck.Checkpointer(state, uri, every=5, track=track) as ckpt:
        ckpt.restore()
        train(20)
        expected = train(17)
        assert ckpt.restore(20) == 20
        assert train(17) == expected
