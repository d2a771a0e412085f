import os
import pickle
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

import deltadeck
from deltadeck.merge import collection, run
from deltadeck.merge.collection import GarbageList
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import keys, nodes, records
from deltadeck.store.format.nodes import Blob, TaggedValue
from tests.faults import fuzz
from tests.faults.crashes import EAGER
from tests.faults.damage import restored
from tests.faults.forging import edit, edit_head
from tests.faults.processes import Process
from tests.faults.workload import new_state

HUGE = TaggedValue("range", [0, 1 << 40, 1])


def add_value(store, node):
    edit_head(store, lambda s: replace(s, tree=nodes.encode({**nodes.decode(s.tree), "x": node})))


def _resumed(uri):
    """Only a writer's restore sets the global generators."""
    with deltadeck.Checkpointer(new_state(), uri) as ckpt:
        ckpt.restore()


def _refusal(_, read, uri):
    fuzz.limit_memory()
    with pytest.raises(deltadeck.DeltaDeckError) as caught:
        read(uri)
    return str(caught.value)


def refusal(uri, read=deltadeck.load):
    """The error of a reader that has little memory."""
    return Process(_refusal, read, uri).result()


def test_crafted_records_give_a_result_or_our_own_error(sample, unfinished, tmp_path):
    outcomes = Process(fuzz.fuzz_records, sample, unfinished, tmp_path, 1, 50).result()
    assert outcomes["refused"] > 10 and outcomes["read"] > 0


@pytest.mark.parametrize("kind", ["eval", "os.system", "pickle", "inline"])
def test_a_crafted_value_runs_no_code(sample, folder_uri, tmp_path, kind):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    add_value(
        sample.copy_to(folder_uri), TaggedValue(kind, ["O", None, Blob(pickle.dumps(Planted()))])
    )
    with pytest.raises(deltadeck.Damaged, match=f"impossible {kind}"):
        deltadeck.load(folder_uri)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "node",
    [
        TaggedValue("deque", [HUGE, None]),
        TaggedValue("inline", ["u1", HUGE, Blob(b"1")]),
        TaggedValue("inline", [HUGE, None, Blob(b"1")]),
        TaggedValue("bytearray", [1 << 40]),
    ],
    ids=["deque", "shape", "dtype", "bytearray"],
)
def test_a_few_bytes_of_state_cannot_ask_for_a_terabyte(sample, folder_uri, node):
    add_value(sample.copy_to(folder_uri), node)
    assert "impossible" in refusal(folder_uri)


def test_a_crafted_generator_state_cannot_ask_for_a_terabyte(sample, folder_uri):
    def change(state):
        trees = nodes.decode(state.tree)
        trees["_rng"].values[trees["_rng"].keys.index("torch")] = 1 << 40
        return replace(state, tree=nodes.encode(trees))

    edit_head(sample.copy_to(folder_uri), change)
    error = refusal(folder_uri, _resumed)
    assert "_rng" in error and "int" in error


@pytest.mark.parametrize("rows", [1 << 34, 1 << 52])
def test_a_shape_that_the_stored_rows_do_not_fill_is_never_allocated(sample, folder_uri, rows):
    def change(state):
        table, *others = state.shards
        return replace(state, shards=[replace(table, shape=(rows, 16)), *others])

    edit_head(sample.copy_to(folder_uri), change)
    assert "table" in refusal(folder_uri)


def test_a_list_that_announces_billions_of_items_is_refused(sample, folder_uri):
    store = sample.copy_to(folder_uri)
    key = keys.ledger(Catalog(store).found.number)
    fuzz.forge(store, key, b"\x81\xa9timelines" + fuzz.ENDLESS_LIST)
    assert key in refusal(folder_uri)


def test_a_newer_format_version_is_refused_by_name(sample, folder_uri, monkeypatch):
    store = sample.copy_to(folder_uri)
    with monkeypatch.context() as patch:
        patch.setattr(records, "FORMAT_VERSION", 3)
        fuzz.forge(store, keys.ledger(9), b"anything")
    before = sorted(Path(folder_uri).rglob("*"))
    for action in (lambda: restored(folder_uri), lambda: run.merge(store, EAGER)):
        with pytest.raises(deltadeck.StoreError, match=r"format version 3.*upgrade deltadeck"):
            action()
    assert sorted(Path(folder_uri).rglob("*")) == before


def test_names_that_lead_outside_the_prefix_are_neither_read_nor_deleted(sample, tmp_path):
    victim, store = (sample.copy_to(f"{tmp_path}/{name}") for name in ("victim", "crafted"))
    outside = [f"objects/../../victim/{key}" for key in sample.objects]
    outside += [f"{victim.uri}/{key}" for key in sample.objects]
    for entry in Catalog(store).ledger.garbage:
        edit(store, entry.key, GarbageList, lambda _: GarbageList(outside))

    def lead_outside(state):
        table, *others = state.shards
        chunks = [replace(chunk, object=f"../victim/{chunk.object}") for chunk in table.chunks]
        return replace(state, shards=[replace(table, chunks=chunks), *others])

    assert collection.collect(store, grace=0) == (0, None)
    assert all(map(victim.exists, sample.objects))
    edit_head(store, lead_outside)
    with pytest.raises(deltadeck.Damaged, match="impossible chunk"):
        deltadeck.load(store.uri)


def test_a_folder_that_is_a_link_is_neither_read_nor_emptied(sample, tmp_path):
    victim, store = (sample.copy_to(f"{tmp_path}/{name}") for name in ("victim", "crafted"))
    shutil.rmtree(tmp_path / "crafted/objects")
    (tmp_path / "crafted/objects").symlink_to(tmp_path / "victim/objects")
    for action in (lambda: deltadeck.load(store.uri), lambda: collection.collect(store, grace=0)):
        with pytest.raises(deltadeck.DeltaDeckError, match="link"):
            action()
    assert all(map(victim.exists, sample.objects))


@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_an_object_that_is_no_plain_file_is_not_read(sample, folder_uri, kind):
    key = keys.ledger(Catalog(sample.copy_to(folder_uri)).found.number)
    path = Path(folder_uri, key)
    path.unlink()
    if kind == "link":
        path.symlink_to(sample.folder / key)
    else:
        os.mkfifo(path)
    assert f"{path} is a link or" in refusal(folder_uri)


def test_the_last_timeline_number_ends_in_an_error_and_not_a_loop(sample, folder_uri):
    store = sample.copy_to(folder_uri)
    store.put(keys.timeline(99_999_999), b"")
    with pytest.raises(deltadeck.DeltaDeckError, match="timeline"):
        timeline.claim(store, None, ranks=1)
