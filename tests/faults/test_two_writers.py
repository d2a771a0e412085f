import shutil
import threading

import pytest

import deltadeck
from deltadeck import Superseded
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from tests.faults import proxy as faults
from tests.faults.crashes import EAGER
from tests.faults.litter import litter
from tests.faults.processes import PATIENCE
from tests.faults.workload import History, Life, listed_steps, mark_of


def go_on_until_superseded(life):
    with pytest.raises(Superseded, match="another trainer has taken over"), life:
        life.train(20)
        life.secure(keep=True)


def test_the_older_writer_is_superseded_and_its_later_steps_are_never_read(uri, enter_pod):
    history = History()
    enter_pod(uri)
    older = Life(uri, history, salt=1)
    older.train(4)
    older.secure()
    enter_pod(uri)
    with Life(uri, history, salt=2) as newer:
        newer.train(1)
        go_on_until_superseded(older)
        assert listed_steps(uri) == [2, 4]
        newer.train(1)
    run.merge(open_store(uri), EAGER)
    assert mark_of(deltadeck.load(uri)) == (2, 6)
    history.audit(uri)
    assert not litter(open_store(uri))


def test_a_commit_in_flight_at_the_takeover_is_neither_acknowledged_nor_read(
    s3_uri, proxy, enter_pod
):
    history, held, released = History(), threading.Event(), threading.Event()

    def hold_the_commit(exchange):
        if exchange.command == "PUT" and "/commit-00000001-" in exchange.path:
            held.set()
            released.wait(PATIENCE)
        faults.healthy(exchange)

    enter_pod(s3_uri)
    older = Life(s3_uri, history, salt=1)
    older.train(2)
    older.secure()
    proxy.fault = hold_the_commit
    older.train(2)
    assert held.wait(PATIENCE)
    enter_pod(s3_uri)
    with Life(s3_uri, history, salt=2) as newer:
        newer.train(1)
    released.set()
    with pytest.raises(Superseded), older:
        older.ckpt.wait()
    assert listed_steps(s3_uri) == [2, 3]
    history.audit(s3_uri)


@pytest.mark.parametrize("steps", [0, 2], ids=["before its first step", "after it"])
def test_a_writer_whose_store_was_emptied_for_a_new_run_cannot_write_into_it(
    folder_uri, enter_pod, steps
):
    enter_pod(folder_uri)
    older = Life(folder_uri, History(), salt=1, timeout="30s")
    older.train(4)
    older.secure()
    shutil.rmtree(folder_uri)
    history = History()
    enter_pod(folder_uri)
    with Life(folder_uri, history, salt=2) as newer:
        newer.train(steps)
        go_on_until_superseded(older)
        newer.train(2)
    assert mark_of(deltadeck.load(folder_uri)) == (2, steps + 2)
    history.audit(folder_uri)
