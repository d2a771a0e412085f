"""Pooled lookups equal torch's `embedding_bag`."""

import pytest
import torch
from torch.nn.functional import embedding_bag

from deltadeck import DeltaDeckError
from tests.exact import assert_same
from tests.serve.training import CpuServer, Trainer

WIDTHS = 1, 7, 16, 123, 200
DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16
TABLE = "model.float32_16"


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    torch.manual_seed(0)
    tensors = {f"{str(d)[6:]}_{w}": torch.randn(500, w).to(d) for d in DTYPES for w in WIDTHS}
    trainer = Trainer(str(tmp_path_factory.mktemp("pooled")), codes=torch.arange(9), **tensors)
    with trainer.checkpointer:
        trainer.save()
    return trainer


def bags(*sizes):
    ends = torch.tensor(sizes).cumsum(0)
    return torch.randint(500, (int(ends[-1]),)), ends - torch.tensor(sizes)


@pytest.mark.parametrize("cache", ["0", "100Ki", "10Mi"])
@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted"])
def test_sums_and_means_equal_torchs_for_every_type_and_width(tables, cache, pooling):
    ids, offsets = bags(0, 3, 1, 0, 700, *[5] * 100, 0)
    mode = "mean" if pooling == "mean" else "sum"
    with CpuServer(tables.uri, host_cache=cache, tables="*float*") as server:
        for name in server.tables:
            table = tables.history[1][name]
            weights = torch.rand(len(ids)).to(table.dtype) if pooling == "weighted" else None
            ours = server.lookup(name, ids, offsets, pooling=mode, weights=weights)
            if table.element_size() > 2:
                theirs = embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights)
                assert_same(ours, theirs)
            else:  # Summed in float32, and rounded to nearest.
                weights = None if weights is None else weights.float()
                wide = embedding_bag(
                    ids, table.float(), offsets, None, 2, False, mode, False, weights
                )
                torch.testing.assert_close(ours, wide.to(table.dtype))


def test_bags_may_be_given_in_each_of_torchs_ways(tables, kind):
    table, ids = tables.history[1][TABLE], torch.randint(500, (6,))
    with kind(tables.uri, tables=TABLE, gpu_cache="8Ki") as server:

        def check(ids, offsets=None, **options):
            ours = server.lookup(TABLE, ids, offsets, pooling="mean", **options)
            offsets = None if offsets is None else torch.tensor(offsets)
            assert_same(ours.cpu(), embedding_bag(ids, table, offsets, mode="mean", **options))
            assert (ours.step, ours.defaulted) == (1, None)

        check(ids.view(2, 3))
        check(ids, [0, 2, 6])
        check(ids, [0, 2, 6], include_last_offset=True)
        check(ids[:0], [0, 0])
        weighted = server.lookup(TABLE, [3, 4], [0], weights=[2, 0])
        assert_same(weighted.cpu(), 2 * table[3:4])


def test_several_tables_are_pooled_each_in_its_own_way(tables, kind):
    names, (ids, offsets) = [TABLE, "model.float32_7", "model.float64_7"], bags(2, 3)
    with kind(tables.uri, tables=names) as server:
        found = server.lookup_many(
            dict.fromkeys(names, ids), dict.fromkeys(names[:2], offsets), pooling={TABLE: "mean"}
        )
    first, second, third = (tables.history[1][name] for name in names)
    expected = embedding_bag(ids, first, offsets), embedding_bag(ids, second, offsets, mode="sum")
    assert_same([found[name].cpu() for name in names], [*expected, third[ids]])


def test_threads_share_a_large_pooled_lookup(tables):
    ids, offsets = bags(*torch.randint(40, (3000,)).tolist())
    with CpuServer(tables.uri, tables=TABLE, host_cache="8Ki") as server:
        theirs = embedding_bag(ids, tables.history[1][TABLE], offsets, mode="sum")
        assert_same(server.lookup(TABLE, ids, offsets), theirs)
        offsets[2000] = 0
        with pytest.raises(DeltaDeckError, match="never fall"):
            server.lookup(TABLE, ids, offsets)


@pytest.mark.parametrize("with_valkey", [False, True])
def test_the_default_vector_is_pooled_and_marked(tables, with_valkey, request):
    url = request.getfixturevalue("shared").url if with_valkey else None
    with CpuServer(tables.uri, host_cache=0, default=0.5, shared_cache=url) as server:
        sums = server.lookup(TABLE, [7, 500, -1], [0, 2])
    assert_same(sums, torch.stack([tables.history[1][TABLE][7] + 0.5, torch.full((16,), 0.5)]))
    assert sums.defaulted.tolist() == [False, True, True]


def test_bad_bags_are_an_error_that_names_the_cause(tables, kind):
    with kind(tables.uri, tables=[TABLE, "*codes"]) as server:
        for table, ids, options, message in [
            (TABLE, [1, 2], {"offsets": [1]}, "must begin with 0"),
            (TABLE, [1, 2], {"offsets": [0, 2, 1]}, "never fall"),
            (TABLE, [1, 2], {"offsets": [0, 3]}, "within its 2 ids"),
            (TABLE, [1, 2], {"offsets": []}, "must begin with 0"),
            (TABLE, [1, 2], {"offsets": [0.0]}, "give integers"),
            (TABLE, [1, 2], {"pooling": "sum"}, "flat ids with flat offsets"),
            (TABLE, [[1, 2]], {"offsets": [0]}, "flat ids with flat offsets"),
            (TABLE, [[1, 2]], {"pooling": "max"}, 'write "sum" or "mean"'),
            (TABLE, [[1, 2]], {"weights": [1.0]}, "one weight for each id"),
            (TABLE, [[1]], {"weights": [[1.0]], "pooling": "mean"}, 'and "sum"'),
            (TABLE, [[500]], {"pooling": "sum"}, "no row 500"),
            ("model.codes", [[1]], {"pooling": "sum"}, "only 16- to 64-bit floats"),
        ]:
            with pytest.raises(DeltaDeckError, match=message):
                server.lookup(table, ids, **options)
