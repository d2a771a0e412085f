"""The main job, on every kind of store: train, be killed, resume, merge, and be taken over."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import timeline
from deltadeck.store.format import keys
from tests.exact import assert_same, deep_copy
from tests.programs import cli, eventually, steps


def new_state():
    torch.manual_seed(0)
    model = torch.nn.Embedding(20_000, 16, sparse=True)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}


def train(state, step):
    ids = torch.randint(20_000, (8000,), generator=torch.Generator().manual_seed(step))
    state["optimizer"].zero_grad()
    state["model"](ids).square().sum().backward()
    state["optimizer"].step()


def unbroken(count):
    state = new_state()
    for step in range(count):
        train(state, step)
    return deep_copy(state)


def train_for_ever(uri):
    state = new_state()
    with deltadeck.Checkpointer(state, uri, every=1) as ckpt:
        for step in range(ckpt.restore(), 10**9):
            train(state, step)
            ckpt.step()
            if step == 0:
                ckpt.wait()
                print(flush=True)


def test_a_killed_run_resumes_exactly_and_merges(uri):
    program = f"from {__name__} import train_for_ever; train_for_ever({uri!r})"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline()
            eventually(lambda: len(steps(uri)) >= 4)
        finally:
            for process in (trainer, *psutil.Process(trainer.pid).children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    state = new_state()
    with deltadeck.Checkpointer(state, uri, every=1) as ckpt:
        first = ckpt.restore()
        assert first >= 4
        assert_same(deep_copy(state), unbroken(first))
        for step in range(first, last := first + 4):
            train(state, step)
            ckpt.step()
            ckpt.wait()
    cli("merge", uri, "--keep-last", 1, "--keep-for", "1ms", "--grace", "0s", "--bound", 1.01)
    assert steps(uri) == [last]
    assert any(map(keys.is_merged, open_store(uri).list("objects")))
    assert_same(deltadeck.load(uri, last), expected := unbroken(last))
    with deltadeck.EmbeddingServer(uri, poll=None) as server:
        served = server.lookup("model.weight", torch.arange(20_000))
    assert_same(served, expected["model"]["weight"])


def test_writers_that_race_get_timelines_of_their_own(uri):
    open_store(uri).prepare()
    with ThreadPoolExecutor(4) as pool:
        claims = list(pool.map(lambda _: timeline.claim(open_store(uri), None, 1), range(4)))
    assert sorted(claim.first.timeline for claim in claims) == [1, 2, 3, 4]


def test_a_second_writer_shuts_the_first_out(uri):
    def step_and_save(ckpt, state, step):
        train(state, step)
        ckpt.step()
        ckpt.save()

    ours, theirs = new_state(), new_state()
    with pytest.raises(deltadeck.Superseded), deltadeck.Checkpointer(ours, uri) as first:
        step_and_save(first, ours, first.restore())
        first.wait()
        with deltadeck.Checkpointer(theirs, uri) as second:
            step_and_save(second, theirs, second.restore())
        step_and_save(first, ours, 99)
    assert_same(deltadeck.load(uri), unbroken(2))
