"""What is particular to a store in a folder."""

import errno
import fcntl
import mmap
import os

import pytest

from deltadeck import StoreError
from deltadeck.store.backends import files
from deltadeck.store.backends.probe import probe
from deltadeck.store.backends.uri import open_store


@pytest.fixture
def store(folder_uri):
    store = open_store(folder_uri)
    store.prepare()
    return store


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("direct", [True, False], ids=["O_DIRECT", "no O_DIRECT"])
@pytest.mark.parametrize(("start", "size"), [(0, 1 << 20), (4096, (1 << 20) + 13), (1, 1 << 20)])
def test_shared_memory_is_stored_whole_however_it_is_aligned(
    store, monkeypatch, start, size, direct
):
    def refuse_direct(file, command, flags=0, real=fcntl.fcntl):
        return (failing(errno.EINVAL) if flags & os.O_DIRECT else real)(file, command, flags)

    if not direct:
        monkeypatch.setattr(fcntl, "fcntl", refuse_direct)
    with mmap.mmap(-1, 2 << 20) as arena, memoryview(arena) as view:
        view[:] = os.urandom(len(view))
        store.put("objects/a", view[start : start + size])
        assert store.get("objects/a", size) == arena[start : start + size]


def test_a_read_fills_more_buffers_than_one_system_call_takes(store):
    store.put("objects/a", data := os.urandom(9000))
    buffers = [memoryview(bytearray(3)) for _ in range(3000)]
    store.read("objects/a", 0, buffers)
    assert b"".join(buffers) == data


def test_a_mapping_outlives_its_object(store, tmp_path):
    if not files.is_local(tmp_path):
        pytest.skip("the folder for temporary files is not on a local file system")
    store.put("objects/a", b"rows")
    view = store.map("objects/a")
    store.delete(["objects/a"])
    assert view == b"rows"


@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_system_without_hard_links_is_refused_for_that(store, monkeypatch, number):
    monkeypatch.setattr(os, "link", failing(number))
    with pytest.raises(StoreError, match=r"without hard links.*s3://, gs:// or az://"):
        probe(store)
    assert not store.list("catalog")
