"""A program that starts again repeats its arguments, and the run does not repeat their effect."""

from pathlib import Path

import pytest
import torch
from torch import optim

import deltadeck
from tests.exact import assert_same, deep_copy
from tests.restore.stores import read, save
from tests.train.models import Holder, build, train_step

FRESH = {"exclude": ["optimizer"]}


def job(uri, steps=2, restore=None, init_from=None, **model):
    state = build(**model)
    start = save(state, uri, steps, lambda: train_step(state), restore, init_from=init_from)
    return start, state


def sums(state):
    return state["optimizer"].state[state["model"][0].weight]["sum"]


def test_an_exclude_and_a_step_of_init_from_apply_once(tmp_path):
    monday, tuesday = tmp_path / "monday", tmp_path / "tuesday"
    state = build()
    with deltadeck.Checkpointer(state, monday) as ckpt:
        for _ in range(ckpt.restore(**FRESH), 3):
            train_step(state)
            ckpt.step()
            ckpt.save()
    arguments = {"step": 2, **FRESH}
    start, state = job(tuesday, 0, arguments, monday)
    assert start == 2
    assert not sums(state).any()
    _, trained = job(tuesday, 4, arguments, monday)
    start, resumed = job(tuesday, 0, arguments, monday)
    assert start == 6
    assert_same(deep_copy(resumed), deep_copy(trained))


def test_an_exclude_is_obeyed_the_first_time_and_by_read_only_and_later_restores(uri):
    job(uri)
    assert not sums(job(uri, 0, FRESH)[1]).any()
    job(uri, 1, FRESH)
    state = build()
    read(state, uri, **FRESH)
    assert not sums(state).any()
    with deltadeck.Checkpointer(state, uri) as ckpt:
        ckpt.restore(**FRESH)
        assert sums(state).any()
        sums(state).zero_()
        ckpt.restore(**FRESH)
    assert not sums(state).any()


def test_an_exclude_applies_again_where_the_stored_state_does_not_fit(uri):
    job(uri, 2, FRESH)
    start, state = job(uri, 1, FRESH, optimizer=optim.Adam)
    assert (start, state["optimizer"].state[state["model"][0].weight]["step"]) == (2, 1)
    both = {"exclude": ["model", "optimizer"]}
    job(uri, 1, both, optimizer=optim.Adam)
    start, state = job(uri, 0, both, optimizer=optim.Adam, rows=3000)
    assert (start, dict(state["optimizer"].state)) == (4, {})


class Strict(Holder):
    def load_state_dict(self, state):
        self.value.copy_(state["value"])


def test_an_excluded_object_that_refuses_its_stored_state_is_left_as_it_was(uri):
    arguments = {"exclude": ["data"]}
    save({"data": Strict(torch.ones(2))}, uri, restore=arguments)
    state = {"data": Strict(torch.zeros(3))}
    assert save(state, uri, restore=arguments) == 1
    assert_same(state["data"].value, torch.zeros(3))


def trial(uri, lr, steps=2, options=None, scheduled=False):
    model = torch.nn.Linear(2, 1)
    optimizer = optim.SGD(model.parameters(), lr)
    state = {"model": model, "optimizer": optimizer}
    if scheduled:
        state["scheduler"] = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    def train():
        optimizer.step()
        if scheduled:
            state["scheduler"].step()
        else:
            optimizer.param_groups[0]["lr"] /= 2

    save(state, uri, steps, train, {"options": options})
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("scheduled", [False, True])
def test_other_options_are_refused_until_the_program_chooses(uri, scheduled):
    assert trial(uri, 1.0, scheduled=scheduled) == 0.25
    for lr in (0.25, 3.0):
        with pytest.raises(deltadeck.StateError, match=rf"began with lr=1\.0 .* has {lr}"):
            trial(uri, lr, scheduled=scheduled)
    assert trial(uri, 3.0, 1, "stored", scheduled) == 0.125
    changed = 3 / 16 if scheduled else 3 / 2  # A schedule keeps its place.
    assert trial(uri, 3.0, 1, "program", scheduled) == changed
    assert trial(uri, 3.0, 1, "program", scheduled) == changed / 2
    assert trial(uri, 3.0, 0, None, scheduled) == changed / 2


def test_one_optimizer_goes_on_in_a_second_checkpointer_after_its_rate_was_lowered(uri):
    state = build()
    save(state, uri, train=lambda: state["optimizer"].param_groups[0].update(lr=1e-5))
    assert save(state, uri) == 1
    assert job(uri, 0)[1]["optimizer"].param_groups[0]["lr"] == 1e-5


def test_an_optimizer_with_its_parameters_in_another_order_is_refused(uri):
    def state(order):
        model = torch.nn.ParameterDict({name: torch.rand(3) for name in "ab"})
        return {"model": model, "optimizer": optim.Adagrad([model[name] for name in order])}

    save(state("ab"), uri)
    with pytest.raises(
        deltadeck.StateError, match=r"0 of .optimizer. is model\.b, but .* model\.a"
    ):
        read(state("ba"), uri)


def test_what_a_failed_restore_overwrote_cannot_be_excluded_from_the_next(uri):
    job(uri)
    max(Path(uri, "objects").iterdir(), key=lambda path: path.stat().st_size).write_bytes(b"rot")
    with deltadeck.Checkpointer(build(), uri, read_only=True) as ckpt:
        with pytest.raises(deltadeck.Damaged):
            ckpt.restore()
        with pytest.raises(deltadeck.StateError, match='partly overwritten "model"'):
            ckpt.restore(exclude=["model", "optimizer"])
