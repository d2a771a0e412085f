"""What several ranks write together: replicas once, appended rows alone, and all or nothing."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards

import deltadeck
from deltadeck.train.capture.engines import Engines
from tests.capture.test_growth import COMMIT_BYTES, save
from tests.exact import assert_same
from tests.ranks.conftest import on_ranks, outcomes  # noqa: F401
from tests.train.models import Holder, restored

pytestmark = pytest.mark.xdist_group("ranks")


def rows_of(rank, count):
    return torch.arange(count * 16.0).reshape(count, 16) + rank / 2


def sharded(count):
    """Each rank has `count` rows, so that growth moves every shard but the first."""
    rank = dist.get_rank()
    shard = Shard.from_tensor_and_offsets(rows_of(rank, count), [rank * count, 0], rank)
    return init_from_local_shards([shard], dist.get_world_size() * count, 16)


def grow(uri):
    written = []
    for count in (70_000, 70_200):
        holder = Holder(sharded(count))
        with deltadeck.Checkpointer({"table": holder}, uri) as ckpt:
            if not ckpt.restore():
                save(ckpt)
            for more in (100, 200):
                holder.value = sharded(count + more)
                written.append(save(ckpt))
    return written


def test_rows_appended_to_every_shard_are_all_that_is_written(on_ranks, folder_uri):  # noqa: F811
    for written in on_ranks(2, grow, folder_uri):
        assert max(written) < 100 * 68 + COMMIT_BYTES
    for step in range(2, 6):
        expected = torch.cat([rows_of(rank, 69_900 + 100 * step) for rank in range(2)])
        assert_same(deltadeck.load(folder_uri, step)["table"]["value"], expected)


def replicate_through_trouble(uri):
    rank, gather = dist.get_rank(), Engines.gather
    table, late = torch.zeros(50_000, 16), Holder(None if rank else torch.ones(9000, 16))
    written = {}

    def write_first(*arguments):
        table[0] += 1
        return gather(*arguments)

    with deltadeck.Checkpointer({"table": table, "late": late}, uri) as ckpt:
        written["first"] = save(ckpt)
        late.value = torch.full((9000, 16), 2.0)  # Until now only rank 0 has had this tensor.
        written["now shared"] = save(ckpt)
        table[0] += 1
        with patch.object(Engines, "gather", write_first):
            save(ckpt)
        table[:2] = 7
        failure = patch.object(Engines, "scan", side_effect=MemoryError) if rank else nullcontext()
        with failure, pytest.raises((MemoryError, deltadeck.DeltaDeckError)):
            ckpt.save()
        written["after the failure"] = save(ckpt)
    return written


def test_replicas_are_stored_once_whatever_writes_or_fails(on_ranks, folder_uri):  # noqa: F811
    first, second = on_ranks(2, replicate_through_trouble, folder_uri)
    assert max(*second.values(), first["after the failure"]) < COMMIT_BYTES
    for step, head in ((2, [0, 0]), (3, [2, 0]), (4, [7, 7])):
        state = restored({"table": torch.ones(50_000, 16), "late": Holder()}, folder_uri, step)
        assert state["table"][:2, 0].tolist() == head
        assert_same(deltadeck.load(folder_uri, step, rank=1), state)
