"""The sidecar's memory, and what becomes of one whose trainer is gone."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import deltadeck
from deltadeck_sidecar.budget import UploadBudget
from tests.faults import proxy as faults
from tests.faults.processes import Process, is_gone
from tests.programs import eventually


def test_uploads_never_hold_more_than_their_budget_and_an_oversized_one_goes_alone():
    budget, lock, held, totals = UploadBudget(100), threading.Lock(), [], []

    def upload(size):
        with budget.spending(size):
            with lock:
                held.append(size)
                totals.append((len(held), sum(held)))
            time.sleep(0.002)
            with lock:
                held.remove(size)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(upload, [10, 40, 150, 30] * 25))
    assert all(total <= 100 or count == 1 for count, total in totals)
    assert len(totals) == 100 and max(totals)[0] > 1


def saves_twice(pipe, uri):
    counter = torch.zeros(())
    ckpt = deltadeck.Checkpointer({"counter": counter}, uri, every=1)
    while True:
        counter += 1
        ckpt.step()
        if counter == 1:
            ckpt.wait()
        pipe.send(("staged", None))
        pipe.recv()


@pytest.mark.parametrize("fault", [faults.down, faults.silent])
def test_an_orphan_whose_settings_fail_stores_its_step_with_the_next_trainers(
    s3_uri, minio_settings, fault
):
    with closing(faults.Proxy(minio_settings)) as proxy:
        trainer = Process(saves_twice, s3_uri, environment=proxy.environment)
        try:
            trainer.receive()
            proxy.fault = fault
            trainer.pipe.send(None)
            trainer.receive()
        finally:
            [orphan] = trainer.kill()
        try:
            counter = torch.zeros(())
            with deltadeck.Checkpointer({"counter": counter}, s3_uri, timeout="30s") as ckpt:
                assert ckpt.restore() == counter == 2
            eventually(lambda: is_gone(orphan))
        finally:
            if not is_gone(orphan):
                orphan.kill()
