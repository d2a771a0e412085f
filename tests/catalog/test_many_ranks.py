"""What a checkpoint's metadata costs follows what changed, and not the ranks or the tables."""

import pickle

import torch

import deltadeck
from benchmarks.metadata import model
from deltadeck.merge.run import Options, merge
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import keys
from deltadeck.train.restore.source import Choice, Source
from tests.catalog.watching import Watched, stored_bytes, train
from tests.exact import assert_same, deep_copy


def test_a_rank_reads_only_its_own_indexes_and_those_of_its_replicas(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "BYTES_PER_RANK", 1 << 28)
    requests = {}
    for ranks in (8, 40):
        store = Watched(str(tmp_path / str(ranks)))
        run = model.Run(store, ranks)
        for _ in range(3):
            run.checkpoint()
        choice = pickle.loads(pickle.dumps(Choice.of(Catalog(store), None)))
        store.requests.clear()
        source = Source(choice, 5, store)
        for name, _, box in model.boxes(ranks, 5):
            assert [shard.box for shard in source.shards(name, [box])] == [box]
        assert source.shards("model.dense.0")[0].chunks
        assert len(source.tree("optimizer").keys) == len(model.MLPERF_ROWS)
        requests[ranks] = len(store.requests)
        # One for rank 0, one for the ranks with no small table, and one for each of the others.
        assert len(list(filter(keys.SCHEMA.fullmatch, store.list("objects")))) <= 15
    assert requests[8] == requests[40] <= 10


def test_one_changed_row_of_a_thousand_tables_stores_under_40_kb(pod, folder_uri):
    tables = torch.nn.ModuleDict(
        {f"feature_{n}": torch.nn.Embedding(200 + n, 16) for n in range(1000)}
    )
    state = {"model": tables, "optimizer": torch.optim.Adagrad(tables.parameters())}
    with deltadeck.Checkpointer(state, every=1) as ckpt:
        ckpt.step()
        ckpt.wait()
        before = stored_bytes(folder_uri)
        tables["feature_500"].weight.data[7] += 1
        ckpt.step()
    grown, listed = stored_bytes(folder_uri) - before, Catalog(Watched(folder_uri)).find().written
    assert grown < 40_000 and 0 <= grown - listed < 200  # The rest is the root.
    assert_same(deltadeck.load(folder_uri), deep_copy(state))


def test_a_merge_makes_no_more_requests_for_many_kept_saves_than_for_few(pod, folder_uri):
    table, store, costs = torch.zeros(4), Watched(folder_uri), []
    for saves in (5, 100):
        train(table, saves, keep=True)
        merge(store, Options(grace=0))
        train(table, 1)
        for _ in ("one new checkpoint", "nothing new"):
            store.requests.clear()
            merge(store, Options(grace=0))
            costs.append(len(store.requests))
    assert costs[:2] == costs[2:]
    assert len(Catalog(store).points()) >= 105
