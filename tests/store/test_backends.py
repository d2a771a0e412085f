"""Both kinds of store keep the same contract."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deltadeck import ConfigError, Damaged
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


def test_exactly_one_of_many_creators_wins_and_may_repeat_itself(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.create("catalog/a", bytes([n])), range(8)))
    assert sum(won) == 1
    assert store.create("catalog/a", bytes([won.index(True)]))
    assert store.list("catalog") == {"catalog/a"}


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


@pytest.mark.parametrize(
    "written", ["s3://b/run", "S3://b/run/", "s3://b//run", Path("s3://b/run")]
)
def test_spellings_of_a_uri_agree(written):
    assert normalize(written) == "s3://b/run"


@pytest.mark.parametrize("written", ["s3://", "s3:///run", "s3://b/../x", "http://b/run"])
def test_a_malformed_uri_is_refused(written):
    with pytest.raises(ConfigError):
        normalize(written)
