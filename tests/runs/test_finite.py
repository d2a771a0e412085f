import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import deltadeck
from deltadeck.store.format.floats import nonfinite_rows
from deltadeck.store.format.geometry import DTYPES
from deltadeck_sidecar.bad_rows import MOST_ROWS
from tests.ranks.conftest import on_ranks, outcomes  # noqa: F401
from tests.runs.conftest import merge


def finite(uri):
    return [checkpoint.finite for checkpoint in deltadeck.Run(uri).checkpoints()]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", [d for d in DTYPES if "float" in d or "complex" in d])
def test_rows_are_flagged_as_torch_sees_their_values(dtype):
    if dtype.startswith("float4"):
        pytest.skip("it has no NaN and no infinity")
    torch.manual_seed(0)
    kind = getattr(torch, dtype)
    bits = torch.randint(0, 256, (20_000, 16), dtype=torch.uint8)
    special = torch.tensor([math.inf, -math.inf, math.nan, -math.nan]).to(kind)
    bits[:4, : kind.itemsize] = special.view(torch.uint8).reshape(4, -1)
    values = bits.view(kind).to(torch.complex128 if kind.is_complex else torch.float64)
    nan, inf = values.isnan().any(1), values.isinf().any(1)

    found = nonfinite_rows(bits.numpy().reshape(-1).data, dtype, 16)
    assert found["nan"].tolist() == nan.tolist()
    assert ("inf" in found) == bool(inf.any())
    assert not inf.any() or found["inf"].tolist() == inf.tolist()
    assert nonfinite_rows(bits[~(nan | inf)].numpy().reshape(-1).data, dtype, 16) == {}
    for row in range(4):
        assert bool(nonfinite_rows(bits[row].numpy().data, dtype, 16)) == (nan | inf)[row]


def test_finite_is_exact_through_writes_resizes_merges_and_restarts(pod, folder_uri):
    draw = random.Random(3)
    tables = {"a": torch.zeros(40_000, 32), "b": torch.zeros(3 * MOST_ROWS, 2), "c": torch.zeros(3)}

    def rows(table):
        return draw.choice([slice(None, None, 2), *[draw.sample(range(len(table)), 2)] * 3])

    def spoil(table):
        table[rows(table)] = draw.choice([math.nan, math.inf, -math.inf])

    def heal_some(table):
        bad = table.reshape(len(table), -1).isfinite().all(1).logical_not().nonzero()[:, 0]
        table[bad[: draw.choice([1, max(len(bad) - 1, 0), len(bad)])]] = 1

    def heal_all(_):
        for table in tables.values():
            table.nan_to_num_(0, 0, 0)

    def train(table):
        table[rows(table)] += 1

    def shrink(table):
        table.data = table[: max(len(table) * 3 // 4, 3)].clone()

    retention = deltadeck.Retention(keep_last=1000)
    with deltadeck.Checkpointer(tables, folder_uri, every=1, retention=retention) as ckpt:
        expected = [True]
        ckpt.step()
        for step in range(80):
            change = draw.choice([spoil, spoil, heal_some, heal_some, heal_all, train, shrink])
            change(draw.choice(list(tables.values())))
            expected.append(all(table.isfinite().all() for table in tables.values()))
            ckpt.step()
            if step % 7 == 6:
                ckpt.wait()
                merge(folder_uri) if step % 2 else ckpt.restore()
            if step % 17 == 16:
                pod.kill()
                pod.start()
    assert 20 < sum(expected) < 60
    assert finite(folder_uri) == expected


def test_a_mask_of_infinities_is_no_fault_unless_it_gains_a_nan(pod, folder_uri):
    mask, other = torch.full((5000, 8), -math.inf), torch.zeros(5000, 8)
    with deltadeck.Checkpointer({"mask": mask, "other": other}, folder_uri, every=1) as ckpt:
        for table, value in [(mask, 0), (mask, math.nan), (mask, 1), (other, math.inf), (other, 0)]:
            table[7] = value
            ckpt.step()
    assert finite(folder_uri) == [True, False, True, False, True]


def test_a_table_that_leaves_the_state_takes_its_nans_along(pod, folder_uri):
    values = {"good": torch.zeros(4), "bad": torch.full((4,), math.nan)}
    with deltadeck.Checkpointer({"values": values}, folder_uri, every=1) as ckpt:
        ckpt.step()
        del values["bad"]
        ckpt.step()
    assert finite(folder_uri) == [False, True]


def change_on_ranks(uri, changes):
    """Restores a table that is split over the ranks, and saves it after each change."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    table = distribute_tensor(torch.zeros(6000, 8), mesh, [Shard(0)])
    own = table.to_local()
    with deltadeck.Checkpointer({"table": table}, uri, every=1) as ckpt:
        ckpt.restore()
        for row, value in changes:
            if row // len(own) == dist.get_rank():
                own[row % len(own)] = value
            ckpt.step()


@pytest.mark.xdist_group("ranks")
def test_bad_rows_are_followed_onto_other_numbers_of_ranks(on_ranks, folder_uri):  # noqa: F811
    on_ranks(3, change_on_ranks, folder_uri, [(0, 1), (5999, math.nan), (2500, math.inf)])
    on_ranks(2, change_on_ranks, folder_uri, [(5999, 1), (2500, 1), (3000, math.nan)])
    on_ranks(2, change_on_ranks, folder_uri, [(0, 2), (3000, 1)])
    assert finite(folder_uri) == [True, False, False, False, True, False, False, True]
