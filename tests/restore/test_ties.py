"""Tensors that share memory when saved and no longer do, or the reverse."""

import pytest
import torch

import deltadeck
from deltadeck import WarmStart
from tests.exact import assert_same, deep_copy
from tests.restore.stores import read, save
from tests.train.models import Holder


def tables(tied):
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(2000, 16) for name in "ab"})
    if tied:
        model["b"].weight = model["a"].weight
    return {"model": model}


@pytest.fixture(scope="module")
def untied_later(tmp_path_factory):
    """Step 1 is tied. Step 2 is not, and its two tables lie on the same first chunks."""
    uri, copies = tmp_path_factory.mktemp("ties"), {}
    for step, tied in ((1, True), (2, False)):
        state = tables(tied)

        def train(model=state["model"]):
            model["a"].weight.data[1] += 1
            model["b"].weight.data[2] += 2

        save(state, uri, train=train)
        copies[step] = deep_copy(state)
    return uri, copies


def test_load_ties_only_what_was_one_tensor(untied_later):
    uri, copies = untied_later
    for step, expected in copies.items():
        loaded = deltadeck.load(uri, step)
        assert_same(loaded, expected)
        assert (loaded["model"]["a.weight"] is loaded["model"]["b.weight"]) == (step == 1)


@pytest.mark.parametrize("warm", [False, True])
def test_tied_tensors_refuse_two_values_and_stay_untouched(untied_later, tmp_path, warm):
    uri, state = untied_later[0], tables(tied=True)
    before, start = deep_copy(state), WarmStart(uri)
    with pytest.raises(deltadeck.StateError, match=r"b\.weight shares its memory with model\.a"):
        read(state, tmp_path, init_from=start) if warm else read(state, uri)
    assert_same(deep_copy(state), before)


def test_tensors_that_overlap_cannot_both_be_restored(untied_later):
    state, memory = tables(tied=False), torch.zeros(3000, 16)
    state["model"]["a"].weight.data, state["model"]["b"].weight.data = memory[:2000], memory[1000:]
    with pytest.raises(deltadeck.StateError, match="does not equal that of step 2"):
        read(state, untied_later[0])


def test_values_that_an_object_keeps_are_tied_as_they_were_saved(uri):
    one, zeros = torch.rand(5), torch.zeros(5)
    save({"held": Holder([one, one]), "dict": {"a": torch.rand(5), "b": torch.rand(5)}}, uri)
    state = {"held": Holder(), "dict": {"a": zeros, "b": zeros}}
    read(state, uri)
    assert state["held"].value[0] is state["held"].value[1]
    assert_same(state["dict"], deltadeck.load(uri)["dict"])
