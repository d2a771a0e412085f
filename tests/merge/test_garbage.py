"""Garbage is bounded by bytes as well as by time, and a slow reader is spared."""

import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import deltadeck
from deltadeck import Retention
from deltadeck.merge import usage
from deltadeck.merge.due import Backlog, backlog_of, merge_due
from deltadeck.merge.run import Options, merge
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import readers
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.store.format import keys
from deltadeck.store.format.keys import Point
from tests.catalog.watching import stored_bytes, train
from tests.faults.litter import litter
from tests.faults.namespaces import mount_private_tmpfs
from tests.faults.processes import Process
from tests.faults.sample import Sample
from tests.programs import eventually, steps

ALL = slice(None)
NEWEST = Retention(keep_last=1, keep_for="0s")


def test_with_every_row_changing_the_store_holds_its_checkpoints_and_three_states(pod, folder_uri):
    table, store, merges = torch.rand(8192, 64), open_store(folder_uri), 0
    with deltadeck.Checkpointer({"table": table}, every=1) as ckpt:
        for _ in range(50):
            table += 1
            ckpt.step()
            ckpt.wait()
            if merge_due(backlog_of(Catalog(store))):
                merges += merge(store, Options()).published
            assert stored_bytes(folder_uri) <= (len(steps(folder_uri)) + 3) * table.nbytes
    assert merges == 3 and litter(store)


def test_a_slow_reader_keeps_its_checkpoint_and_no_more(pod, folder_uri, monkeypatch):
    monkeypatch.setattr(readers, "QUICK_SECONDS", 0.01)
    table, store, attempts = torch.zeros(8192, 64), open_store(folder_uri), []

    def read_slowly(catalog):
        attempts.append(catalog.manifest(catalog.head).objects())
        eventually(lambda: any(map(keys.READER.fullmatch, store.list("catalog"))))
        for _ in range(2):
            train(table, 6, rows=ALL)
            merge(store, Options(retention=NEWEST, grace=0))
        assert steps(folder_uri) == [13] and all(map(store.exists, attempts[0]))
        assert stored_bytes(folder_uri) < 2.1 * table.nbytes

    train(table, 1, rows=ALL)
    with_catalog(store, read_slowly)
    merge(store, Options(grace=0))
    assert not litter(store) and not any(map(keys.READER.fullmatch, store.list("catalog")))


def _merge_on_a_full_disk(_, sample, disk):
    if not mount_private_tmpfs(disk, 24 << 20):
        return None
    store = sample.copy_to(f"{disk}/store")
    with suppress(OSError):
        Path(disk, "ballast").write_bytes(bytes(24 << 20))
    report = merge(store, Options())
    return (
        report.folds,
        steps(store.uri),
        stored_bytes(store.uri),
        deltadeck.load(store.uri)["table"].numpy(),
    )


def test_a_merge_frees_a_disk_that_is_full_to_the_last_byte(pod, tmp_path):
    table = torch.rand(8192, 64)
    train(table, 6, rows=ALL, retention=NEWEST)
    train(table, 4, rows=slice(None, None, 4))
    (disk := tmp_path / "disk").mkdir()
    outcome = Process(_merge_on_a_full_disk, Sample(tmp_path / "store", None), str(disk)).result()
    if outcome is None:
        pytest.skip("this kernel lets no ordinary process mount a file system of its own")
    folds, listed, size, restored = outcome
    assert (folds, listed) == (1, [10]) and size < 4 * table.nbytes
    assert restored.tobytes() == table.numpy().tobytes()


@pytest.mark.parametrize(
    ("backlog", "bound", "due"),
    [
        (Backlog(3, 1 << 20, 1000, 400), None, False),
        (Backlog(3, 1 << 20, 1000, 400), 1.2, True),
        (Backlog(3, 1 << 20, 1000, 600), None, True),
        (Backlog(3, 1 << 20, 1000, 600), 3, False),
        (Backlog(0, 0, 1000, 600), None, False),
        (Backlog(16, 0, 1000, 0), None, True),
        (Backlog(4, 4 << 30, 1 << 30, 0), None, True),
    ],
)
def test_a_merge_is_due_by_the_bound_by_count_or_by_bytes(backlog, bound, due):
    assert merge_due(backlog, bound) == due


@pytest.mark.parametrize("seed", range(30))
def test_the_usage_table_names_just_what_the_listed_checkpoints_use(seed):
    rng, listed, rows = random.Random(seed), {}, np.empty((3, 0), np.uint64)
    for merge_number in range(6):
        points = [Point(1 + merge_number // 2, 10 * merge_number + n) for n in range(4)]
        new = {p: set(rng.sample("abcdefghijklmnop", rng.randrange(1, 5))) for p in points}
        parts = [usage.before(rows, points[0]), usage.rows_of(new.items())]
        listed = {
            p: names for p, names in (listed | new).items() if rng.random() < 0.6 or p == points[-1]
        }
        rows = usage.combine(parts, list(listed))
        assert set(rows[0]) == set(usage.hashes(set().union(*listed.values())))
