"""The copy on local disk, and the cache that replicas share."""

from pathlib import Path

import pytest
import torch

import deltadeck
from deltadeck import ConfigError, StoreError
from deltadeck.mirror.version import RowPatch
from deltadeck.serve.cache.shared import EXPIRY_SECONDS
from tests.minio import free_port
from tests.serve.conftest import running_valkey
from tests.serve.training import CpuServer

USERS = "model.users"


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


def test_a_restart_catches_up_by_deltas(trainer, disk):
    CpuServer(trainer.uri, disk=disk).close()
    for _ in range(3):
        trainer.save(users=10)
        with CpuServer(trainer.uri, disk=disk) as server:
            assert server.stats.read_bytes == 10 * 36 + 16
            trainer.check_all(server)
    assert len(list(disk.glob("deltadeck-rows-*"))) == 2


def test_a_server_that_died_in_a_refresh_restarts_with_the_store_down(trainer, disk, monkeypatch):
    def die_halfway(patch, matrix):
        matrix[patch.ids[::2]] = 0
        raise SystemExit

    with CpuServer(trainer.uri, disk=disk, poll=None) as server, monkeypatch.context() as patched:
        trainer.save(users=100, items=100)
        patched.setattr(RowPatch, "lay_on", die_halfway)
        with pytest.raises(SystemExit):
            server.refresh()
    trainer.checkpointer.close()
    Path(trainer.uri).rename(disk.with_name("away"))
    with CpuServer(trainer.uri, disk=disk) as server:
        trainer.check_all(server)
        assert "cannot read" in server.stats.error


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("rows-*", lambda path: path.write_bytes(bytes(path.stat().st_size))),
        ("rows-*", lambda path: path.write_bytes(b"short")),
        ("rows-*", Path.unlink),
        ("copy", lambda path: path.write_bytes(path.read_bytes()[:-1])),
    ],
    ids=["zeroed", "cut short", "missing", "record"],
)
def test_a_damaged_copy_is_read_again_from_the_store(finished, disk, file, harm):
    CpuServer(finished.uri, disk=disk).close()
    for path in disk.glob(f"deltadeck-{file}"):
        harm(path)
    with CpuServer(finished.uri, disk=disk) as server:
        finished.check(USERS, torch.arange(4000), server.lookup(USERS, torch.arange(4000)))


def test_the_copy_of_another_store_is_never_served(finished, disk, tmp_path):
    CpuServer(finished.uri, disk=disk).close()
    (disk / "notes.txt").write_text("mine")
    with pytest.raises(StoreError):
        CpuServer(tmp_path / "elsewhere", disk=disk)
    assert (disk / "notes.txt").read_text() == "mine"


def test_a_restart_may_serve_other_tables(finished, disk):
    for tables, names in [(USERS, [USERS]), ("*s[ec]*", [USERS, "model.scale"]), (USERS, [USERS])]:
        with CpuServer(finished.uri, disk=disk, tables=tables) as server:
            assert list(server.tables) == names


def test_two_servers_cannot_use_one_folder(finished, disk):
    with CpuServer(finished.uri, disk=disk), pytest.raises(ConfigError, match="another server"):
        CpuServer(finished.uri, disk=disk)


def test_optimizer_state_is_in_no_tier(folder_uri, disk):
    class Wrapped:
        def __init__(self, state):
            self.state_dict, self.load_state_dict = state, print

    model = torch.nn.Embedding(5000, 8)
    adagrad = torch.optim.Adagrad(model.parameters())
    fused = {"state": {"weight": {"momentum1": torch.ones(5000)}}}
    state = {
        "model": model,
        "solver": adagrad,
        "fused": Wrapped(lambda: fused),
        "all": Wrapped(lambda: {"inner": [adagrad.state_dict()], "ema": torch.ones(2)}),
    }
    with deltadeck.Checkpointer(state, folder_uri) as checkpointer:
        checkpointer.save()
    with CpuServer(folder_uri, disk=disk, tables="*") as server:
        assert list(server.tables) == ["model.weight", "all.ema"]
        assert server.stats.read_bytes < 161_000
    assert sum(path.stat().st_size for path in disk.iterdir()) < 165_000


def test_replicas_share_rows_even_at_different_steps(trainer, shared):
    ids, options = torch.arange(1000), {"host_cache": 0, "shared_cache": shared.url, "poll": None}
    with CpuServer(trainer.uri, **options) as old, CpuServer(trainer.uri, **options) as new:
        old.lookup(USERS, ids.repeat(2))
        assert shared.dbsize() == 1000
        changed = int((trainer.change("users", 400) < 1000).sum())
        trainer.save()
        new.refresh()
        trainer.check(USERS, ids, new.lookup(USERS, ids))
        answered = new.stats.answered[USERS]
        assert (answered.shared, answered.disk) == (1000 - changed, changed)
        rows = old.lookup(USERS, ids)
        assert rows.step == 1
        trainer.check(USERS, ids, rows)


def test_a_wrong_or_dead_shared_cache_changes_no_reply(finished, shared):
    ids = torch.arange(30)
    with CpuServer(finished.uri, host_cache=0, shared_cache=shared.url) as server:
        server.lookup(USERS, ids)
        for number, key in enumerate(shared.keys()):
            shared.set(key, bytes(31 + number % 3))
        finished.check(USERS, ids, server.lookup(USERS, ids))
        shared.process.kill()
        shared.process.wait()
        finished.check(USERS, ids, server.lookup(USERS, ids))
        assert server.stats.answered[USERS].shared == 0


def test_shared_rows_expire_and_a_refused_write_does_not_stop_reads(finished, shared, caplog):
    ids = torch.arange(30)
    with CpuServer(finished.uri, host_cache=0, shared_cache=shared.url) as server:
        server.lookup(USERS, ids[:10])
        assert all(0 < shared.ttl(key) <= EXPIRY_SECONDS for key in shared.scan_iter())
        shared.config_set("maxmemory", 1)
        for _ in range(3):
            finished.check(USERS, ids, server.lookup(USERS, ids))
        assert (shared.dbsize(), server.stats.answered[USERS].shared) == (10, 30)
    assert caplog.text.count("the shared cache fails writes") == 1


def test_a_valkey_in_cluster_mode_is_refused_by_name(finished, tmp_path):
    options = "--cluster-enabled", "yes", "--cluster-port", str(free_port())
    with (
        running_valkey(tmp_path, *options) as shared,
        pytest.raises(ConfigError, match="cluster mode"),
    ):
        CpuServer(finished.uri, shared_cache=shared.url)
