"""FBGEMM's kernels run on the CPU here, where they keep their queues but have no cache."""

from contextlib import ExitStack

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.train_pipeline import train_pipelines

from benchmarks.gpu import uvm
from deltadeck.train.integrations.torchrec import kernels, marks

GPU = torch.device("cuda", 3)


def test_a_rollback_forgets_the_batch_that_was_prefetched(tmp_path, monkeypatch, capsys):
    """Each forward pass must take the cache slots of its own batch off the kernel's queue."""
    kind, checked = kernels.SplitTableBatchedEmbeddingBagsCodegen, []
    forward = kind.forward

    def queue(context, module):
        """TorchRec's prefetch needs streams. This queues a batch's ids in place of their slots."""
        (features,) = batch = context.input_dist_tensors_requests.pop(module.forward._name).wait()
        for kernel in kernels.fused_kernels(module):
            kernel.timesteps_prefetched.append(kernel.timestep)
            kernel.lxu_cache_locations_list.append(features.values().int())
            kernel.lxu_cache_locking_counter = kernel.lxu_cache_locking_counter.sum() + 1
        return batch

    def prefetch(context, modules, *_):
        for module in modules:
            name = module.forward._name
            context.module_input_post_prefetch[name] = queue(context, module)
            context.module_contexts_post_prefetch[name] = context.module_contexts.pop(name)

    def prefetch_of_1_6(batch, context, modules, *_):
        return {module.forward._name: queue(context, module) for module in modules}

    def check_queue(kernel, indices, *args, **kwargs):
        checked.append(
            [slots.tolist() for slots in kernel.lxu_cache_locations_list] == [indices.tolist()]
            and len(kernel.timesteps_prefetched) == kernel.lxu_cache_locking_counter == 1
        )
        kernel.lxu_cache_locking_counter -= 1
        return forward(kernel, indices, *args, **kwargs)

    if hasattr(train_pipelines, "prefetch_embeddings"):
        monkeypatch.setattr(train_pipelines, "prefetch_embeddings", prefetch)
    else:
        monkeypatch.setattr(train_pipelines, "_prefetch_embeddings", prefetch_of_1_6)
        monkeypatch.setattr(uvm.Batch, "record_stream", lambda *_: None)
    monkeypatch.setattr(kind, "forward", check_queue)
    uvm.run(torch.device("cpu"), tmp_path)
    assert checked and all(checked)
    assert capsys.readouterr().out.count("bit for bit") == 2


@pytest.mark.parametrize("sizes", [None, [[1], [3], [2]]])
def test_marking_a_batch_never_blocks_the_host(gpu, monkeypatch, sizes):
    weights, hooks = [gpu.managed((rows, 4), device=GPU) for rows in (10, 20)], []
    kernel = torch.nn.Module()
    vars(kernel).update(
        embedding_specs=[(10, 4), (20, 4)],
        feature_table_map=[0, 1, 0],
        current_device=GPU,
        optimizer=EmbOptimType.EXACT_SGD,
        split_embedding_weights=lambda: weights,
        split_optimizer_states=list,
    )
    monkeypatch.setattr(marks, "fused_kernels", lambda model: [kernel])
    monkeypatch.setattr(marks, "on_update", lambda kernel, mark: hooks.append(mark) or ExitStack())
    tables = list(marks.watch_kernels(torch.nn.Module(), ExitStack()))
    assert gpu.used[3] < 30  # The flags are beside the tables.

    indices = torch.tensor([3, 4, 15, 16, 17, 9], device=GPU)
    offsets = [0, 2, 2, 3, 5, 6, 6] if sizes else [0, 0, 2, 3, 5, 5, 6]
    offsets = torch.tensor(offsets, device=GPU)
    with gpu.counting() as counts:
        hooks[0](indices, offsets, batch_size_per_feature_per_rank=sizes)
    assert counts["syncs"] == 0
    marked = [table.flags.nonzero()[:, 0].tolist() for table in tables]
    assert marked == [[0, 3, 4, 9], [0, 15, 16, 17]]
