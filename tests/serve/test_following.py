"""The server follows the store, and every reply equals the checkpoint that it names."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

import deltadeck
from deltadeck import Damaged, StoreError
from deltadeck.merge.planner import Bound
from deltadeck.merge.run import Options, merge
from deltadeck.mirror.version import RowPatch
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.tables import Tables
from deltadeck.store.format import geometry
from tests.exact import assert_same
from tests.faults.forging import edit_head
from tests.programs import eventually
from tests.serve.training import CpuServer, GpuServer

USERS, ITEMS = "model.users", "model.items"


def merge_all(uri, grace=0):
    return merge(open_store(uri), Options(Bound(reads=1), grace=grace)).published


def cost(server):
    """The rows that a refresh changes, and the bytes that it reads."""
    rows, size = server.stats.changed_rows, server.stats.read_bytes
    server.refresh()
    return server.stats.changed_rows - rows, server.stats.read_bytes - size


@pytest.mark.parametrize(
    ("kind", "with_valkey"), [(CpuServer, False), (CpuServer, True), (GpuServer, False)]
)
def test_lookups_racing_with_updates_and_evictions_equal_their_checkpoint(
    trainer, kind, with_valkey, request
):
    if kind is GpuServer:
        request.getfixturevalue("device")
    url = request.getfixturevalue("shared").url if with_valkey else None
    options = {"host_cache": "8Ki", "gpu_cache": "4Ki", "poll": "1ms", "shared_cache": url}
    done, seen = threading.Event(), [0, 0, 0]

    def look(number):
        while not done.wait(0.2 if kind is GpuServer else 0.0005):  # The interpreter hogs the GIL.
            ids = {USERS: (torch.rand(40) ** 6 * 4000).long(), ITEMS: torch.randint(150, (20,))}
            found = server.lookup_many(ids)
            assert found[USERS].step == found[ITEMS].step >= seen[number]
            for name, rows in found.items():
                trainer.check(name, ids[name], rows)
            weights = server.weights(ITEMS)[ITEMS]
            assert_same(weights.cpu(), trainer.history[weights.step][ITEMS])
            seen[number] = found[USERS].step

    with kind(trainer.uri, **options) as server, ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(look, number) for number in range(3)]
        try:
            for turn in range(2 if kind is GpuServer else 5):
                trainer.save(users=2000, items=3000)
                trainer.save(users=1000, items=500)
                if turn % 3 == 1:
                    merge_all(trainer.uri)
                eventually(lambda: min(seen) == trainer.step or any(r.done() for r in readers))
        finally:
            done.set()
        for reader in readers:
            reader.result()
        answered = server.stats.answered[USERS]
        assert answered.disk > 0 < (answered.gpu if kind is GpuServer else answered.host)


def test_new_rows_are_served_before_the_files_have_them(trainer, monkeypatch):
    lay_on, checked = RowPatch.lay_on, []

    def look_first(patch, matrix):
        trainer.check_all(server)
        checked.append(server.step)
        lay_on(patch, matrix)

    with CpuServer(trainer.uri, host_cache="8Ki", poll=None) as server:
        monkeypatch.setattr(RowPatch, "lay_on", look_first)
        trainer.save(users=500, items=500)
        server.refresh()
    assert checked == [2, 2]


def test_it_follows_by_itself(start_trainer, uri):
    trainer = start_trainer(uri, users=torch.randn(4000, 8))
    with CpuServer(uri, poll="20ms") as server:
        trainer.save(users=10)
        eventually(lambda: server.step == 2)
        trainer.check_all(server)


def test_a_refresh_reads_only_the_changed_rows_even_across_merges(trainer):
    with CpuServer(trainer.uri, host_cache="20Ki", poll=None) as server:
        trainer.save(users=10)
        assert cost(server) == (10, 10 * 36 + 16)
        assert cost(server) == (0, 0)
        assert merge_all(trainer.uri)
        trainer.save(users=20)
        assert cost(server) == (20, 20 * 36 + 16)
        trainer.save(users=30)
        assert merge_all(trainer.uri, grace=600)
        assert cost(server) == (30, 30 * 36 + 16)
        trainer.save(users=40)
        assert merge_all(trainer.uri)
        assert cost(server)[0] == 40
        trainer.check_all(server)


def test_a_refresh_updates_cached_rows_and_keeps_the_rest(trainer, kind):
    ids = torch.arange(2000, 2040)
    with kind(trainer.uri, host_cache="40Ki", gpu_cache="40Ki", poll=None) as server:
        server.lookup_many({USERS: ids, ITEMS: ids})
        misses = server.stats.answered[USERS].disk
        trainer.save(users=2000, items=2000)
        assert server.refresh() == 2
        for name in (USERS, ITEMS):
            trainer.check(name, ids, server.lookup(name, ids))
        assert server.stats.answered[USERS].disk == misses


def test_a_rollback_is_followed_and_touches_only_the_rows_that_differ(trainer):
    trainer.save(users=50)
    trainer.save(users=50, items=50)
    abandoned = trainer.history[3]
    with CpuServer(trainer.uri, host_cache="40Ki", poll=None) as server:
        trainer.check_all(server)
        trainer.roll_back(1)
        trainer.save(users=5)
        trainer.save()
        differing = sum(
            int((abandoned[n] != t).any(1).sum()) for n, t in trainer.history[3].items()
        )
        assert cost(server)[0] == differing
        trainer.check_all(server)


def test_tables_may_come_go_and_change_their_shape(trainer, kind):
    with kind(trainer.uri, host_cache="40Ki", gpu_cache="40Ki", poll=None) as server:
        server.lookup(USERS, [1])
        trainer.tensors = {"users": torch.randn(90, 4), "tags": torch.randn(10, 2)}
        trainer.save()
        server.refresh()
        trainer.save(users=5, tags=1)
        server.refresh()
        assert server.tables == {USERS: (90, 4), "model.tags": (10, 2)}
        trainer.check_all(server)


def test_a_table_of_several_ranges_catches_up_over_many_deltas(start_trainer):
    trainer = start_trainer(users=torch.zeros(geometry.RANGE_BLOCKS * 64 + 40, 1 << 14))
    with CpuServer(trainer.uri, host_cache="4Mi", poll=None) as server:
        for _ in range(3):
            trainer.history.clear()
            trainer.tensors["users"][-30:] += 1
            trainer.save(users=5)
        changed = int(trainer.tensors["users"].view(torch.int32).any(1).sum())
        assert cost(server)[0] == changed
        trainer.check_all(server)


def test_a_store_that_was_made_anew_is_not_taken_for_the_old_one(start_trainer):
    first = start_trainer(users=torch.randn(4000, 8))
    with CpuServer(first.uri, poll=None) as server:
        first.checkpointer.close()
        shutil.rmtree(first.uri)
        second = start_trainer(users=torch.randn(4000, 8))
        server.refresh()
        second.check_all(server)


def test_it_serves_on_while_the_store_is_down_and_then_catches_up(trainer):
    store = Path(trainer.uri)
    with CpuServer(store, host_cache="8Ki", poll="10ms") as server:
        away = store.rename(store.with_name("away"))
        eventually(lambda: server.stats.error)
        with pytest.raises(StoreError):
            server.refresh()
        trainer.check_all(server)
        away.rename(store)
        trainer.save(users=10)
        eventually(lambda: server.step == 2 and not server.stats.error)
        trainer.check_all(server)


@pytest.mark.parametrize("damage", ["a flipped bit", "a wrong digest"])
def test_damage_is_an_error_and_the_last_checkpoint_stays(trainer, damage, tmp_path):
    with CpuServer(trainer.uri, disk=tmp_path / "disk", poll=None) as server:
        files, store = set((tmp_path / "disk").iterdir()), open_store(trainer.uri)
        trainer.save(users=10, items=10)
        catalog = Catalog(store)
        if damage == "a flipped bit":
            chunk = Tables(catalog.manifest(catalog.head)).shards(ITEMS)[0].chunks[-1]
            data = bytearray(store.get(chunk.object, 1 << 20))
            data[chunk.offset] ^= 1
            store.put(chunk.object, data)
        else:
            edit_head(store, lambda s: replace(s, shards=[replace(x, digest=1) for x in s.shards]))
        with pytest.raises(Damaged):
            server.refresh()
        trainer.step = 1
        trainer.check_all(server)
        assert set((tmp_path / "disk").iterdir()) == files
    with pytest.raises(Damaged):
        CpuServer(trainer.uri)


def test_a_pin_holds_off_the_next_checkpoint(trainer):
    with CpuServer(trainer.uri, poll="1ms") as server:
        with server.pinned() as step:
            size = server.stats.read_bytes
            trainer.save(users=10)
            eventually(lambda: server.stats.read_bytes > size)
            assert server.lookup(USERS, [0]).step == server.weights(ITEMS)[ITEMS].step == step == 1
            with pytest.raises(deltadeck.ConfigError, match="inside pinned"):
                server.refresh()
        assert server.refresh() == 2
