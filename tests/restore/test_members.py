"""Generators and dicts in a state, and loading a part of one."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import deltadeck
from tests.exact import assert_same, deep_copy
from tests.restore.stores import read, save
from tests.train.models import build


def test_generators_and_dicts_are_restored_in_place_and_the_global_ones_only_for_writers(uri):
    def members(seed):
        progress = {"epoch": seed, "best": torch.full([2], seed), f"only in {seed}": [seed]}
        shuffle = torch.Generator().manual_seed(seed)
        return {"shuffle": shuffle, "progress": progress, "seen": Counter(a=seed)}

    def generators():
        return random.getstate(), np.random.get_state()[1], torch.get_rng_state()

    saved, state = members(1), members(2)
    save(saved, uri)
    at_save, best = generators(), state["progress"]["best"]
    random.random(), np.random.seed(5), torch.rand(1)
    later = generators()
    read(state, uri)
    assert_same(generators(), later)
    assert_same(state["shuffle"].get_state(), saved["shuffle"].get_state())
    assert_same([state["progress"], state["seen"]], [saved["progress"], saved["seen"]])
    assert state["progress"]["best"] is best
    save(state, uri, steps=0)
    assert_same(generators(), at_save)


@pytest.mark.parametrize("name", ["model", "optimizer"])
def test_a_state_dict_is_refused_in_place_of_its_owner(uri, name):
    with pytest.raises(deltadeck.StateError, match="give the module or optimizer itself"):
        deltadeck.Checkpointer({name: build()[name].state_dict()}, uri)


def test_load_reads_only_what_is_asked_for(uri):
    state = build(rows=300_000)  # Adagrad's sums reach into objects of their own.
    save(state, uri)
    model = deep_copy(state)["model"]
    max(Path(uri, "objects").glob("*"), key=lambda p: (p.stat().st_size > 1e6, p)).unlink()
    assert_same(deltadeck.load(uri, only=["model"]), {"model": model})
    assert list(deltadeck.load(uri, only="*.bias")["model"]) == ["2.bias"]
    assert list(deltadeck.load(uri, only=["model.2"])["model"]) == ["2.weight", "2.bias"]
    assert list(deltadeck.load(uri, only=["optimizer.param*"])["optimizer"]) == ["param_groups"]
    with pytest.raises(deltadeck.ConfigError, match='"mode" matches nothing; step 1 has model'):
        deltadeck.load(uri, only=["mode"])
    with pytest.raises(deltadeck.Damaged, match="is missing"):
        deltadeck.load(uri)
