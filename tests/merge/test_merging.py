"""Merges of stores that real trainers wrote."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import deltadeck
from deltadeck import Retention
from deltadeck.merge.planner import Bound
from deltadeck.merge.run import Options, merge
from deltadeck.merge.stacks import Stacks
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import keys, layers
from tests.exact import assert_same
from tests.faults.litter import litter
from tests.programs import eventually, steps

NEWEST = Retention(keep_last=1, keep_for="0s")
RANGE = 16 * 8192
"""Rows of 512 bytes in a range."""


def write(table, rows_of_steps, **options):
    with deltadeck.Checkpointer({"table": table}, **options) as ckpt:
        ckpt.restore()
        for rows in rows_of_steps:
            table[rows] += 1
            ckpt.step()
            ckpt.save(keep=False)


def head_shard(store):
    catalog = Catalog(store)
    return catalog.manifest(catalog.head).ranks[0].shards[0]


def data_objects(store):
    return set(filter(keys.OBJECT.fullmatch, store.list("objects")))


def files(uri):
    found = (path for path in Path(uri).rglob("*") if path.is_file() and "root-" not in path.name)
    return {path.relative_to(uri) for path in found}


def test_workers_split_the_ranges_and_rewrite_no_untouched_block(pod, folder_uri):
    table, store = torch.rand(3 * RANGE, 128), open_store(folder_uri)
    write(table, [[], [5, 2 * RANGE], [6, 3 * RANGE - 1], slice(0, 8192), [7]])
    options = {"bound": Bound(1.0), "workers": 2, "retention": NEWEST, "grace": 0}

    first, again = (merge(store, Options(index=0, **options)) for _ in range(2))
    assert not first.published and again.written_bytes == 0
    assert_same(deltadeck.load(folder_uri), {"table": table})

    last = merge(store, Options(index=1, **options))
    assert last.published
    assert [round(r.written_bytes / 2**22) for r in (first, last)] == [1, 2]
    assert not layers.deltas(head_shard(store)) and steps(folder_uri) == [5]
    assert_same(deltadeck.load(folder_uri), {"table": table})


def test_hot_rows_fold_with_each_other_and_never_revive_overwritten_ones(pod, folder_uri):
    table, store = torch.rand(4 * 8192, 128), open_store(folder_uri)
    hot = torch.arange(0, len(table), 8)
    write(table, [[], *[hot] * 5, slice(8192, 16384), hot[:100]])
    stack = Stacks(store).measure(head_shard(store))
    assert stack.layers[0].union == pytest.approx(len(hot) * 516, rel=0.01)

    report = merge(store, Options())
    assert report.written_bytes < len(hot) * 516
    assert len(layers.deltas(head_shard(store))) < len(stack.layers)
    assert_same(deltadeck.load(folder_uri), {"table": table})


def test_merges_that_run_at_once_do_no_harm(uri):
    table, store = torch.rand(30_000, 16), open_store(uri)
    write(table, [[], *torch.randint(len(table), (4, 300))], uri=uri)
    options = Options(bound=Bound(1.0), retention=NEWEST)
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda _: merge(store, options), range(3)))
    assert any(report.published for report in reports)
    merge(store, Options(grace=0))
    assert not litter(store) and len(data_objects(store)) == 1
    assert_same(deltadeck.load(uri), {"table": table})


def test_garbage_waits_out_its_grace_and_only_ours_is_deleted(pod, folder_uri):
    table, store = torch.rand(3000, 16), open_store(folder_uri)
    write(table, [slice(None)] * 3)
    foreign = {Path(name) for name in ("notes", "objects/cat.png", "catalog/commit-1", "merges/x")}
    orphan = Path("objects/00000001-000000000002-r000000-0000000099.draft-0123456789abcdef")
    uploading = Path("objects/00000001-000000000004-r000000-0000000100")
    for name in (*foreign, orphan, uploading):
        Path(folder_uri, name).write_bytes(b"x")
    before = files(folder_uri)

    report = merge(store, Options(retention=NEWEST))
    assert steps(folder_uri) == [3] and before <= files(folder_uri)
    assert report.collect_after == pytest.approx(time.time() + 600, abs=60)

    report = merge(store, Options(grace=0))
    assert (report.published, report.collect_after) == (False, None)
    assert {*foreign, uploading} <= files(folder_uri) and orphan not in files(folder_uri)
    assert litter(store) == {"objects/cat.png", str(uploading)}
    assert_same(deltadeck.load(folder_uri), {"table": table})


def test_a_merge_obeys_the_policy_that_the_trainer_stored(pod, folder_uri):
    table, store = torch.rand(100, 4), open_store(folder_uri)
    write(table, [[0]] * 9, retention=Retention(keep_last=7, keep_for="0s"))
    merge(store, Options())
    write(table, [[0]] * 2)
    merge(store, Options(collect=False))
    assert steps(folder_uri) == list(range(3, 12))
    merge(store, Options())
    assert steps(folder_uri) == list(range(5, 12))


def test_the_last_checkpoint_before_nans_outlives_retention(pod, folder_uri):
    table, store = torch.rand(3000, 4), open_store(folder_uri)
    write(table, [[0]] * 3)
    merge(store, Options(retention=NEWEST, grace=0))
    with deltadeck.Checkpointer({"table": table}, every=1) as ckpt:
        for step in range(ckpt.restore(), 7):
            table[step] = float("nan")
            ckpt.step()
    for _ in range(2):
        write(table, [[4]])
        merge(store, Options(grace=0))
    assert steps(folder_uri) == [3, 9]
    assert not deltadeck.load(folder_uri, 3)["table"].isnan().any()


@pytest.mark.parametrize("claimed", [False, True])
def test_a_trainer_survives_the_collection_of_the_step_it_restored(pod, folder_uri, claimed):
    table, store = torch.rand(3000, 16), open_store(folder_uri)
    write(table, [slice(None)] * 3)
    with deltadeck.Checkpointer({"table": table}) as ckpt:
        ckpt.restore(1)
        if claimed:
            ckpt.step()
        merge(store, Options(retention=NEWEST, grace=0))
        table[0] += 1
        ckpt.step()
    assert (ckpt.stats.written_bytes < table.nbytes) == claimed
    assert_same(deltadeck.load(folder_uri), {"table": table})


def test_outside_kubernetes_merges_happen_by_themselves(folder_uri):
    table, store = torch.rand(10_000, 16), open_store(folder_uri)
    with deltadeck.Checkpointer({"table": table}, folder_uri, every=1) as ckpt:
        for step in range(20):
            table[torch.randint(len(table), (1000,))] += 1
            ckpt.step()
            if step == 9:
                eventually(lambda: Catalog(store).version)
    shard = head_shard(store)
    assert layers.stored_size(shard.box, shard.chunks) <= 1.5 * table.nbytes
    assert_same(deltadeck.load(folder_uri), {"table": table})
