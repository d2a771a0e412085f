"""Sharded state goes out and comes in, on two real ranks."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import deltadeck
from deltadeck.convert import dcp_writer, safetensors
from deltadeck.convert.exporting import export
from deltadeck.convert.importing import import_checkpoint
from deltadeck.store.backends.uri import open_store
from tests.convert.states import noise
from tests.exact import assert_same
from tests.ranks import jobs, torchrec_jobs
from tests.ranks.conftest import on_ranks, outcomes  # noqa: F401

# Columns are cut after 12 bytes, where digests do not add up.
WHOLE = {"rows": noise(torch.int32, 101, 4), "columns": noise(torch.int32, 50, 5)}
INNER = noise(torch.int32, 3, 4, 6)


def convert(folder, ours, theirs):
    """Returns three ways to fill a state, each by another format."""
    with deltadeck.Checkpointer(ours, folder / "store") as ckpt:
        ckpt.save()
    dcp.save(theirs, checkpoint_id=folder / "theirs")
    if dist.get_rank() == 0:
        export(open_store(folder / "store"), folder / "dcp", dcp_writer.write, None, 0, ())
        export(open_store(folder / "store"), folder / "file", safetensors.write, None, 1, ())
        import_checkpoint(folder / "theirs", open_store(folder / "from-dcp"), None, None)
        import_checkpoint(folder / "file", open_store(folder / "from-file"), None, None)
    dist.barrier()

    def restore(state, name):
        with deltadeck.Checkpointer(state, folder / name, read_only=True) as ckpt:
            ckpt.restore()

    return (
        lambda state: dcp.load(state, checkpoint_id=folder / "dcp"),
        lambda state: restore(state, "from-dcp"),
        lambda state: restore(state, "from-file"),
    )


def dtensors(folder):
    mesh = init_device_mesh("cpu", (2,))

    def spread(factor, *dims):
        pairs = zip(WHOLE, dims, strict=True)
        return {k: distribute_tensor(WHOLE[k] * factor, mesh, [Shard(dim)]) for k, dim in pairs}

    own = {"own": torch.full((2,), dist.get_rank())}
    inner = {"inner": {"value": distribute_tensor(INNER, mesh, [Shard(2)])}}
    for fill in convert(folder, spread(1, 0, 1) | own, spread(1, 0, 1) | inner):
        fill(state := spread(0, 1, 0))
        assert_same({name: tensor.full_tensor() for name, tensor in state.items()}, WHOLE)


def torchrec_tables(folder):
    state, train = torchrec_jobs.tables()
    train()
    expected = jobs.whole(state)
    for fill in convert(folder, state, state):
        train()
        fill(state)
        assert_same(jobs.whole(state), expected)
    return expected


def test_dtensors_come_back_in_other_shards(on_ranks, tmp_path):  # noqa: F811
    on_ranks(2, dtensors, tmp_path)
    expected = WHOLE | {"own": torch.full((2,), 1)}
    assert_same(sorted(load_file(tmp_path / "file").items()), sorted(expected.items()))
    assert_same(deltadeck.load(tmp_path / "from-dcp")["inner"]["value"], INNER)


def test_torchrec_tables_and_fused_optimizer_state_come_back(on_ranks, tmp_path):  # noqa: F811
    expected, _ = on_ranks(2, torchrec_tables, tmp_path)
    found = load_file(tmp_path / "file")
    assert_same({name: found[name] for name in expected}, expected)
