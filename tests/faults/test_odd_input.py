import os
import shutil
from pathlib import Path

import pytest
import torch

import deltadeck
from deltadeck.merge import run
from deltadeck.store.backends.uri import normalize, open_store
from deltadeck.store.format import keys
from tests.exact import assert_same, deep_copy
from tests.faults.crashes import EAGER
from tests.faults.damage import verify
from tests.faults.workload import listed_steps
from tests.train.models import Holder


def assert_every_step_restores(uri, state, change, blank):
    """Three checkpoints with `change` between them, before a merge and after it."""
    copies = {}
    with deltadeck.Checkpointer(state, uri, every=1) as ckpt:
        for step in range(ckpt.restore() + 1, 4):
            change(step)
            copies[step] = deep_copy(state)
            ckpt.step()
    for _ in range(2):
        for step, copy in copies.items():
            assert_same(deltadeck.load(uri, step), copy)
        with deltadeck.Checkpointer(fresh := blank(), uri, read_only=True) as ckpt:
            assert ckpt.restore() == 3
        assert_same(deep_copy(fresh), copies[3])
        run.merge(open_store(uri), EAGER)
    assert verify(uri) is None


def test_any_name_is_only_a_name(uri, enter_pod):
    names = ["a/b", "../../up", "/", ".", "", " ", "a.b", "埋め込み", "جدول", "🙂", "\0\n", "%s{0}"]
    names += ["é", "e\u0301", "Case", "case", "x" * 5000]

    def make():
        return {name: torch.full((3000, 4), float(n)) for n, name in enumerate(names)}

    enter_pod(uri)
    state = make()
    assert_every_step_restores(
        uri, state, lambda step: [table[step].add_(1) for table in state.values()], make
    )


def test_two_tables_of_one_name_stay_apart(folder_uri, enter_pod):
    tables = [torch.full((3000, 4), float(number)) for number in range(5)]
    nested = {"b.c": tables[0], "b": {"c": tables[1], "c#2": tables[2]}, 0: tables[3]}
    enter_pod(folder_uri)
    assert_every_step_restores(
        folder_uri,
        {"a": Holder(nested), "a.value.0": tables[4]},
        lambda step: tables[step][step].add_(1),
        lambda: {"a": Holder({}), "a.value.0": torch.zeros(3000, 4)},
    )


def test_empty_scalar_and_strided_tensors_restore_in_place(folder_uri, enter_pod):
    def make():
        def block():
            return torch.arange(60_000.0).reshape(3000, 20)

        return {
            "no rows": torch.empty(0, 8),
            "no columns": torch.empty(8, 0),
            "nothing": torch.empty(0, dtype=torch.int8),
            "scalar": torch.tensor(1.5),
            "flag": torch.tensor(True),
            "transposed": block().T,
            "columns": block()[:, 3:8],
            "every other row": block()[1::2],
            "every third column": block()[:, ::3],
            "one column": block()[:, 7],
            "permuted": block().reshape(30, 100, 20).permute(2, 0, 1),
            "conjugate": torch.complex(block(), block()).conj(),
        }

    def change(step):
        for tensor in state.values():
            (tensor[step : step + 2] if tensor.dim() else tensor).fill_(step % 2)

    enter_pod(folder_uri)
    state = make()
    assert_every_step_restores(folder_uri, state, change, make)


def test_a_table_that_grows_restores_at_each_size(folder_uri, enter_pod):
    holder = Holder(torch.ones(3000, 4))

    def grow(step):
        holder.value[step] = 7
        holder.value = torch.cat([holder.value, torch.full((step % 2 * 500, 4), float(step))])

    enter_pod(folder_uri)
    assert_every_step_restores(
        folder_uri, {"h": holder}, grow, lambda: {"h": Holder(torch.ones(3000, 4))}
    )


def test_a_table_that_shrinks_while_it_is_being_shipped_restores(folder_uri, enter_pod):
    table = torch.ones(1 << 20, 16)
    enter_pod(folder_uri)
    with deltadeck.Checkpointer({"table": table}, folder_uri, every=1) as ckpt:
        ckpt.restore()
        ckpt.step()
        table.data = torch.full((10, 16), 2.0)
        while not listed_steps(folder_uri):
            ckpt.step()
    assert_same(deltadeck.load(folder_uri), {"table": torch.full((10, 16), 2.0)})


@pytest.mark.soak
def test_a_table_past_two_to_the_31_elements_restores(folder_uri):
    table = torch.zeros((1 << 25) + 1000, 64, dtype=torch.uint8)
    rows = torch.tensor([0, (1 << 25) - 1, 1 << 25, len(table) - 1])
    with deltadeck.Checkpointer({"table": table}, folder_uri) as ckpt:
        ckpt.restore()
        for step in (1, 2):
            table[rows[step - 1 :]] = step
            ckpt.step()
            ckpt.save()
        assert ckpt.stats.last_written_bytes < 1 << 20
    assert table.numel() > 1 << 31
    assert torch.equal(deltadeck.load(folder_uri)["table"], table)


def test_every_spelling_of_a_folder_is_one_store(sample, tmp_path, monkeypatch):
    folder = tmp_path / "my run #1 é"
    sample.copy_to(str(folder))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    spellings = [folder, f"{folder}/", f"~/{folder.name}", folder.name, f"./{folder.name}//"]
    spellings += [folder.as_uri(), f"file://{folder}", f"file://localhost{folder}"]
    spellings += [Path(folder.as_uri()), f"{folder}\n", f" {folder.as_uri()}\r\n"]
    for spelling in spellings:
        assert normalize(spelling) == str(folder), spelling
    sample.history.check(deltadeck.load(f"~/{folder.name}/"), 11)


def test_every_spelling_of_a_prefix_is_one_store(sample, s3_uri):
    uri = f"{s3_uri}/my run+1 é%20?#&"
    sample.copy_to(uri)
    for spelling in (f"{uri}/", Path(uri), f"S3{uri[2:]}", f" {uri}\n", f"\ufeff{uri}"):
        assert normalize(spelling) == uri, spelling
    run.merge(open_store(uri), EAGER)
    sample.history.audit(f"{uri}/")


@pytest.mark.parametrize(
    "text",
    [
        "ftp://bucket/run",
        Path("ftp://bucket/run"),
        "s3:bucket/run",
        "s3://",
        "s3://bucket/../other",
        "s3://key:hun/ter2@bucket/run",
        "https://key:hunter2@host/bucket",
        "file://elsewhere/run",
        "~nobody-of-this-name/run",
        "run\0",
        os.fsdecode(b"run\xff"),
        b"run",
        7,
    ],
    ids=ascii,
)
def test_what_names_no_store_is_refused_and_never_becomes_a_local_folder(text):
    with pytest.raises(deltadeck.ConfigError) as caught:
        normalize(text)
    assert "ter2" not in str(caught.value)


def test_a_copy_that_has_lost_its_empty_folders_still_merges(sample, folder_uri):
    store = sample.copy_to(folder_uri)
    shutil.rmtree(Path(folder_uri, keys.MERGES))
    assert run.merge(store, EAGER).folds
    sample.history.audit(folder_uri)


def test_a_store_leaves_its_neighbours_and_other_files_alone(sample, uri):
    neighbours = [sample.copy_to(name) for name in (uri, f"{uri}2", f"{uri}/objects/inner")]
    store = neighbours.pop(0)
    ours = next(key for key in sample.objects if key.startswith(keys.OBJECTS))
    foreign = ["notes.txt", "catalog/.DS_Store", "objects/model.pt", "merges/x", f"{ours}.bak"]
    for key in foreign:
        store.put(key, b"not ours")
    assert run.merge(store, EAGER).deleted_objects
    assert [store.get(key, 100) for key in foreign] == [b"not ours"] * len(foreign)
    for neighbour in neighbours:
        assert all(map(neighbour.exists, sample.objects))
    sample.history.audit(uri)
