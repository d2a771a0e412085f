"""Which checkpoint is served: the newest finite one, a kept step, or that of a tag."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from deltadeck import ConfigError, NoCheckpoint, StoreError
from deltadeck.store.backends.folder import FolderStore
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels
from tests.exact import assert_same
from tests.serve.test_following import cost, merge_all
from tests.serve.training import CpuServer

USERS = "model.users"
NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float32, NAN), (torch.float16, INF), (torch.bfloat16, -INF), (torch.float8_e5m2, NAN)],
)
def test_a_checkpoint_that_has_gone_bad_is_not_served(start_trainer, dtype, value, caplog):
    trainer = start_trainer(users=torch.ones(4000, 8).to(dtype))

    def save(row, value):
        trainer.tensors["users"][row] = torch.tensor(value).to(dtype)
        return trainer.save()

    with CpuServer(trainer.uri, poll=None) as server:
        assert (save(1, 2.0), save(3999, value), save(7, value)) == (2, 3, 4)
        assert (server.refresh(), server.stats.nonfinite_step) == (2, 4)
        assert "model.users holds a NaN or an infinity at step 4, so step 2" in caplog.text
        with CpuServer(trainer.uri) as later:
            assert (later.step, later.stats.nonfinite_step) == (2, 4)
            assert_same(later.weights(USERS), trainer.history[2])
        save(7, 0.0)
        assert (server.refresh(), server.stats.nonfinite_step) == (2, 5)
        assert_same(server.weights(USERS), trainer.history[2])
        save(3999, 0.0)
        assert (server.refresh(), server.stats.nonfinite_step) == (6, None)
        trainer.check_all(server)


def test_only_served_tensors_that_began_finite_count(start_trainer):
    mask, other = torch.tensor([0, -INF, 0]), torch.zeros(3)
    trainer = start_trainer(users=torch.randn(40, 8), mask=mask, other=other)
    mask[:], other[0] = torch.tensor([-INF, 0, 0]), NAN
    trainer.save()
    with CpuServer(trainer.uri, tables=[USERS, "*mask"]) as server:
        assert (server.step, server.stats.nonfinite_step) == (2, None)


def test_with_no_finite_checkpoint_nothing_is_served_unless_a_step_is_named(trainer, tmp_path):
    trainer.tensors["late"] = torch.tensor([NAN])
    trainer.save()
    with pytest.raises(NoCheckpoint, match=r"no finite checkpoint: model\.late holds a NaN"):
        CpuServer(trainer.uri, tables=["*late"], disk=tmp_path / "disk")
    with CpuServer(trainer.uri, step=2, disk=tmp_path / "disk") as server:
        assert server.lookup("model.late", [0]).isnan()
    trainer.checkpointer.close()
    shutil.rmtree(trainer.uri)
    with pytest.raises(StoreError):  # Nor from the local copy.
        CpuServer(trainer.uri, disk=tmp_path / "disk")


def test_a_server_stays_on_a_step(trainer):
    trainer.save(users=100)
    with CpuServer(trainer.uri, step=1, poll=None) as server:
        trainer.save(users=100)
        merge_all(trainer.uri)
        assert cost(server) == (0, 0)
        trainer.step = 1
        trainer.check_all(server)
    with pytest.raises(NoCheckpoint, match="no checkpoint of step 9"):
        CpuServer(trainer.uri, step=9)
    for step in (-1, 1.0, True):
        with pytest.raises(ConfigError, match="whole number"):
            CpuServer(trainer.uri, step=step)


def test_moving_a_tag_promotes_and_rolls_back_by_deltas_with_no_trainer(trainer, tmp_path):
    for _ in range(3):
        trainer.save(users=20)
    trainer.checkpointer.close()
    trainer.tag("prod", 2)
    options = {"step": "prod", "host_cache": "20Ki", "disk": tmp_path / "disk", "poll": None}
    with CpuServer(trainer.uri, **options) as server:
        delta = 20 * 36 + 16
        for trainer.step, size in [(3, delta), (4, delta), (2, 0), (4, 0), (3, 0), (1, None)]:
            trainer.tag("prod", trainer.step)
            changed, read = cost(server)
            assert changed <= 40 and size in (read, None)
            trainer.check_all(server)
        labels.untag(open_store(trainer.uri), "prod")
        with pytest.raises(NoCheckpoint, match="no tag 'prod'"):
            server.refresh()
        trainer.check_all(server)
    Path(trainer.uri).rename(tmp_path / "away")
    with CpuServer(trainer.uri, **options) as server:
        trainer.check_all(server)


@pytest.mark.parametrize("step", [None, "prod"])
def test_an_idle_server_makes_three_small_requests_and_notices_a_merge(trainer, step, monkeypatch):
    trainer.tag("prod", 1)
    calls = Counter()

    def counted(name, method):
        return lambda *args, **kwargs: calls.update([name]) or method(*args, **kwargs)

    with CpuServer(trainer.uri, step=step, poll=None) as server:
        for _ in range(3):  # The commits and the ledgers that it would ask for next are collected.
            trainer.save(users=10)
            trainer.tag("prod", trainer.step)
            merge_all(trainer.uri)
        assert server.refresh() == 4
        trainer.check_all(server)
        for name in ("get", "read", "map", "exists", "list", "put", "create"):
            monkeypatch.setattr(FolderStore, name, counted(name, getattr(FolderStore, name)))
        server.refresh()
        assert 0 < calls.total() <= 3 and "list" not in calls


def test_tensors_that_are_tied_and_then_untied_each_keep_their_own_rows(start_trainer):
    a = torch.randn(2000, 8)
    trainer = start_trainer(a=a, b=a)
    with CpuServer(trainer.uri, poll=None) as server:
        for trainer.tensors["b"] in (a, a.clone(), a):
            trainer.save(a=5, b=5)
            server.refresh()
            trainer.check_all(server)
            with CpuServer(trainer.uri) as later:
                trainer.check_all(later)
