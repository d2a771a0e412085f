"""A new run takes over yesterday's tensors, though its model differs."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import deltadeck
from deltadeck import WarmStart
from deltadeck.train.state.training_state import State
from tests.exact import assert_same, deep_copy
from tests.restore.stores import read, save
from tests.test_docs import run_python

SPARSE = (optim.SparseAdam, partial(optim.SGD, momentum=0.9))
OPTIMIZERS = {
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5),
    "adam": partial(optim.Adam, amsgrad=True),
    "adafactor": optim.Adafactor,
    "rprop": optim.Rprop,
    "sparse_adam": SPARSE[0],
    "sparse_momentum": SPARSE[1],
}


def build(sizes, optimizer=OPTIMIZERS["adagrad"], lr=0.1, dtype=None, width=4):
    tables = {
        name: nn.Embedding(rows, width, sparse=optimizer in SPARSE, dtype=dtype)
        for name, rows in sizes.items()
    }
    model = nn.ModuleDict(tables)
    return {"model": model, "optimizer": optimizer(list(model.parameters()), lr=lr)}


def train(state):
    state["optimizer"].zero_grad()
    tables = state["model"].values()
    sum(
        table(torch.randint(table.num_embeddings, (30,))).square().sum() for table in tables
    ).backward()
    state["optimizer"].step()


def state_of(state, table):
    own = state["optimizer"].state[state["model"][table].weight]
    return {k: v.to_dense() if torch.is_tensor(v) else v for k, v in own.items()}


@pytest.fixture(scope="module")
def yesterday(tmp_path_factory):
    """A store with every optimizer, each on a model of its own."""
    uri, sizes = tmp_path_factory.mktemp("yesterday"), {"user": 50, "item": 40, "gone": 7}
    states = {name: build(sizes, optimizer) for name, optimizer in OPTIMIZERS.items()}
    members = {name: state["model"] for name, state in states.items()}
    members |= {f"{name}_optimizer": state["optimizer"] for name, state in states.items()}
    save(members, uri, 3, lambda: [train(state) for state in states.values()])
    return uri, states


@pytest.fixture
def start(yesterday, tmp_path):
    def run(state, kind="adagrad", rename=None, **options):
        rename = {kind: "model", **(rename or {})}
        return read(state, tmp_path, init_from=WarmStart(yesterday[0], rename=rename, **options))

    return run


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_rows_and_their_optimizer_state_follow_growth_renames_and_renumbering(
    yesterday, start, kind
):
    old, order = yesterday[1][kind], torch.tensor([39, -1, 0, 7, 7])
    state = build({"country": 3, "movie": 5, "user": 60}, OPTIMIZERS[kind], lr=0.3)
    initial = deep_copy(state)["model"]
    changes = {"new": ["model.c*"], "rows": {"model.movie": order}}
    assert start(state, kind, {f"{kind}.item": "model.movie"}, **changes) == 0

    fresh = {"sum": 0.5, "step_size": 0.3}
    grown = torch.cat([torch.arange(50), torch.full([10], -1)])
    for table, origin, rows in (("user", "user", grown), ("movie", "item", order)):
        kept = (rows >= 0)[:, None]
        expected = torch.where(kept, old["model"][origin].weight[rows], initial[f"{table}.weight"])
        assert_same(state["model"][table].weight, expected)
        expected = {
            name: torch.where(kept, value[rows], fresh.get(name, 0.0))
            if torch.is_tensor(value) and value.dim() and len(value) > 1
            else value
            for name, value in state_of(old, origin).items()
        }
        assert_same(state_of(state, table), expected)
    assert_same(state["model"]["country"].weight, initial["country.weight"])
    assert state_of(state, "country").get("step", 0) == 0
    assert state["optimizer"].param_groups[0]["lr"] == 0.3
    train(state)


def test_cast_converts_tensors_and_their_state(yesterday, start):
    old, state = yesterday[1]["adam"], build({"user": 55}, OPTIMIZERS["adam"], dtype=torch.bfloat16)
    start(state, "adam", cast=True)
    assert_same(state["model"]["user"].weight[:50], old["model"]["user"].weight.bfloat16())
    carried, before = state_of(state, "user"), state_of(old, "user")
    assert_same(carried["exp_avg"][:50], before["exp_avg"].bfloat16())
    assert_same(carried["step"], before["step"])


def test_exclude_leaves_a_tensor_or_an_optimizer_as_it_is(yesterday, start):
    state = build({"user": 50, "item": 9}, optim.Adam)
    item = state["model"]["item"].weight.clone()
    start(state, exclude=["model.item", "optimizer"])
    assert_same(state["model"]["user"].weight, yesterday[1]["adagrad"]["model"]["user"].weight)
    assert_same(state["model"]["item"].weight, item)
    assert not state["optimizer"].state


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"sizes": {"users": 50}}, {}, r"no model\.users\.weight; .* new=.* has \w+\.user\.weight"),
        ({"sizes": {"user": 49}}, {}, "has 49 rows but step 3 has 50; say in rows="),
        ({"width": 8}, {}, r"has shape \(50, 8\) but"),
        ({"dtype": torch.float64}, {}, "float64 but step 3 has float32; .* cast=True"),
        ({"optimizer": optim.Adam}, {}, 'keeps sum, where .* exclude "optimizer"'),
        ({}, {"new": ["model.usr"]}, "new matches nothing"),
        ({}, {"exclude": ["optimiser"]}, "exclude matches nothing"),
        ({}, {"rename": {"nothing": "model.user"}}, "rename matches nothing"),
        ({}, {"rename": {"adagrad.item": "model.movie"}}, "which matches nothing"),
        ({}, {"rename": {"adam": "model"}}, "renames both"),
        ({}, {"rows": {"model.item": [0]}}, "rows matches nothing"),
        ({}, {"rows": {"model.user": [0]}}, "has 1 numbers"),
        ({}, {"rows": {"model.user": range(1, 51)}}, "names row 50"),
        ({}, {"rows": {"model.user": [0.5] * 50}}, "whole numbers"),
        ({}, {"rows": {"model.user": [-2] * 50}}, "holds -2"),
    ],
)
def test_what_does_not_fit_is_named_before_anything_changes(start, model, options, message):
    state = build(**{"sizes": {"user": 50}} | model)
    before = deep_copy(state)
    with pytest.raises(deltadeck.DeltaDeckError, match=message):
        start(state, **options)
    assert_same(deep_copy(state), before)


def test_the_same_program_starts_warm_once_and_then_resumes(yesterday, uri, caplog):
    def program(steps):
        state = build({"user": 60, "country": 3})
        start = WarmStart(yesterday[0], rename={"adagrad": "model"}, new=["model.country"])
        return save(state, uri, steps, lambda: train(state), init_from=start), deep_copy(state)

    start, trained = program(2)
    assert start == 0
    assert "grown: model.user.weight (50 to 60 rows); new: model.country.weight" in caplog.text
    assert "left out: adagrad.item.weight, adagrad.gone.weight" in caplog.text
    assert_same(program(0), (2, trained))


def test_a_plain_restore_of_a_changed_model_points_to_warm_start(yesterday):
    with pytest.raises(deltadeck.StateError, match=r"WarmStart.* It has adam\.user\.weight"):
        read({"adam": build({"users": 50})["model"]}, yesterday[0])


@pytest.mark.parametrize("rows", [None, {"table": range(1999, -1, -1)}])
def test_damage_is_named_and_never_started_from(uri, tmp_path, rows):
    save({"table": torch.rand(2000, 8)}, uri)
    part = max(Path(uri, "objects").iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(part.read_bytes())
    data[100] ^= 1
    part.write_bytes(data)
    with pytest.raises(deltadeck.Damaged, match=part.name):
        read({"table": torch.zeros(2000, 8)}, tmp_path, init_from=WarmStart(uri, rows=rows))


def test_without_stored_names_state_follows_a_shape_that_only_one_parameter_has(
    tmp_path, monkeypatch
):
    states = {"clear": build({"a": 5, "b": 6}), "ambiguous": build({"a": 5, "b": 5})}
    with monkeypatch.context() as patch:  # As the first release wrote them.
        patch.setattr(State, "parameter_names", lambda _: {})
        for name, state in states.items():
            save(state, tmp_path / name, train=partial(train, state))
    today = build({"b": 6, "a": 5})
    with pytest.raises(deltadeck.StateError, match=r'fits model.a.weight, .*exclude=\["optimizer"'):
        read(copy.deepcopy(today), tmp_path, init_from=WarmStart(tmp_path / "ambiguous"))
    read(today, tmp_path, init_from=WarmStart(tmp_path / "clear"))
    assert_same(state_of(today, "a"), state_of(states["clear"], "a"))


def test_the_manuals_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python("docs/restoring.md")
    monday, tuesday = (deltadeck.load(day)["model"] for day in ("monday", "tuesday"))
    assert_same(tuesday["movie.weight"], monday["item.weight"])
