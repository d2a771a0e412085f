"""Every kind of store keeps the same contract."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deltadeck import ConfigError, Damaged, StoreError
from deltadeck.store.backends.interface import Missing
from deltadeck.store.backends.probe import probe
from deltadeck.store.backends.uri import normalize, open_store


@pytest.fixture
def store(uri):
    store = open_store(uri)
    store.prepare()
    return store


@pytest.mark.parametrize("size", [10, (5 << 20) + 7])
def test_a_ranged_read_fills_each_buffer_in_turn(store, size):
    data = bytes(range(251)) * (size // 251 + 1)
    store.put("objects/a", memoryview(data)[:size])
    buffers = [bytearray(3), bytearray(0), bytearray(size - 5)]
    store.read("objects/a", 2, [memoryview(buffer) for buffer in buffers])
    assert b"".join(buffers) == data[2:size]
    assert store.get("objects/a", size) == data[:size]


def test_exactly_one_of_two_racing_writers_wins_and_may_repeat_itself(store):
    stores, start = (store, open_store(store.uri)), threading.Barrier(2)

    def create(key, writer):
        start.wait()
        return stores[writer].create(key, bytes([writer]))

    keys = {f"catalog/{number}" for number in range(8)}
    with ThreadPoolExecutor(2) as pool:
        for key in keys:
            won = list(pool.map(create, (key, key), (0, 1)))
            assert sum(won) == 1
            assert store.get(key, 1) == bytes([won.index(True)])
    assert store.create(key, bytes([won.index(True)]))
    assert store.list("catalog") == keys


def test_an_odd_prefix_is_a_store_apart_from_its_neighbours(uri):
    names = ("run", "run2", "run/objects/inner", "my run+1 é%20?#&*")
    stores = [open_store(f"{uri}/{name}") for name in names]
    for number, store in enumerate(stores):
        store.prepare()
        store.put(f"objects/{number}", bytes(number))
    for number, store in enumerate(stores):
        assert list(store.entries("objects")) == [(f"objects/{number}", number)]
        assert store.get(f"objects/{number}", 9) == bytes(number)


def test_a_missing_bucket_is_not_an_empty_store(uri):
    store = open_store(uri.replace("://", "://no-"))
    with pytest.raises(StoreError, match=r"does not exist|No such file"):
        store.list("catalog")


def test_a_missing_short_or_oversized_object_is_damage(store):
    store.put("objects/a", b"12345")
    with pytest.raises(Missing, match="objects/b is missing"):
        store.get("objects/b", 9)
    with pytest.raises(Damaged, match="the limit is 4"):
        store.get("objects/a", 4)
    for offset in (3, 7):
        with pytest.raises(Damaged, match="cut short"):
            store.read("objects/a", offset, [memoryview(bytearray(4))])


def test_entries_have_sizes_and_may_be_deleted_as_they_come(store):
    sizes = {f"objects/{size}": size for size in range(5)}
    for key, size in sizes.items():
        store.put(key, bytes(size))
    for key, size in store.entries("objects"):
        assert sizes.pop(key) == size
        store.delete([key])
    assert not sizes and not store.list("objects")


def test_the_probe_leaves_only_its_mark(store):
    probe(store)
    probe(store)
    assert store.list("catalog") == {"catalog/probe"}


def test_deleting_twice_is_no_error(store):
    store.put("objects/a", b"")
    assert store.exists("objects/a")
    store.delete(["objects/a", "objects/a"])
    assert not store.exists("objects/a") and store.list("objects") == set()


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_spellings_of_a_uri_agree(scheme):
    uri = f"{scheme}://b/run"
    for written in (uri, f"{scheme.upper()}://b/run/", f"{scheme}://b//run", Path(uri)):
        assert normalize(written) == uri


@pytest.mark.parametrize(
    "written",
    [
        *("s3://", "s3:///run", "s3://b/../x", "http://b/run", "gs:b/run", "gcs://b/run"),
        *("az://c@account.dfs.core.windows.net/run", "az://c/run?sv=1&sig=secret"),
    ],
)
def test_a_malformed_uri_is_refused(written):
    with pytest.raises(ConfigError) as caught:
        normalize(written)
    assert "secret" not in str(caught.value)


def test_a_malformed_key_for_google_is_refused_at_once(google_uri, tmp_path, monkeypatch):
    (key := tmp_path / "key.json").touch()
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT", str(key))
    with pytest.raises(StoreError, match=r"cannot open gs://.*service account"):
        open_store(google_uri)


def test_azure_without_an_account_is_refused():
    with pytest.raises(ConfigError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        open_store("az://container/run")
