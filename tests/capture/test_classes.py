"""Values of the program's own classes come back as they were, and a store chooses no code."""

import enum
import sys
from argparse import Namespace
from collections import namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from types import SimpleNamespace
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
import torch

import deltadeck
from deltadeck.store.format import nodes
from deltadeck.store.format.nodes import Dict, TaggedValue
from deltadeck.train.state import tree
from tests.train.models import Holder

CALLS = []


class Phase(enum.Enum):
    TRAIN = "train"
    ODD = object()


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Best(NamedTuple):
    auc: float
    phase: Phase = Phase.TRAIN


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Key:
    name: str


@dataclass
class Config:
    rates: list
    best: Best
    total: int = field(init=False)

    @dataclass
    class Inner:
        depth: int = 1

    def __post_init__(self):
        CALLS.append("post_init")
        self.total, self.cached = len(self.rates), "beyond the fields"


@dataclass
class Finalized:
    def __del__(self):
        CALLS.append("del")


def values():
    paris = datetime(2024, 10, 27, 2, 30, 0, 5, ZoneInfo("Europe/Paris"), fold=1)
    return {
        "enums": [
            Phase.TRAIN,
            Phase.ODD,
            Level.LOW,
            Access.READ | Access.WRITE,
            Access(0),
            Access(9),
        ],
        "tuples": [Best(0.5), Pair([1], Pair(2, 3))],
        "dataclasses": [Config([0.1], Best(0.7)), Config.Inner(2), {Key("a"): Level.LOW}],
        "dates": [date(2024, 2, 29), paris, paris.astimezone(UTC), time(1, 2), datetime.min],
        "zones": [UTC, timezone(timedelta(hours=-3), "BRT")],
        "namespaces": [Namespace(lr=0.1, **{"odd-name": Phase.TRAIN}), SimpleNamespace(a=1)],
        "others": [Decimal("1.10"), UUID(int=5)],
        Phase.TRAIN: "as a key",
    }


def test_they_come_back_as_they_were_without_a_call_to_their_class(folder_uri):
    saved, weights = values(), torch.randn(5000, 4)
    state = {
        "held": Holder(saved),
        "tensors": Holder(Pair(weights, Namespace(weights=weights + 1))),
    }
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.save()
    CALLS.clear()
    state = {"held": Holder(), "tensors": Holder()}
    deltadeck.Checkpointer(state, folder_uri, read_only=True).restore()
    for value in (state["held"].value, deltadeck.load(folder_uri)["held"]["value"]):
        assert value == saved
        assert repr(value) == repr(saved)
        assert value["dataclasses"][0].cached == "beyond the fields"
    assert torch.equal(state["tensors"].value.left, weights)
    assert torch.equal(state["tensors"].value.right.weights, weights + 1)
    assert not CALLS


def stored(value):
    return nodes.decode(nodes.encode({"": tree.flatten(value, ("",), None)}))[""]


def test_a_class_that_is_defined_inside_a_function_is_found():
    @dataclass
    class Local:
        number: int

    node = stored(Local(1))
    assert tree.unflatten(node, None) == Local(1)
    tree.classes._seen.clear()  # As in a new process.
    assert tree.unflatten(node, None) == Local(1)


def instance(kind, module, name, /, **content):
    return TaggedValue(kind, [module, name, Dict("dict", list(content), list(content.values()))])


@pytest.mark.parametrize(
    ("node", "plain"),
    [
        (instance("dataclass", "this", "Zen", a=1), {"a": 1}),
        (instance("dataclass", "subprocess", "Popen", args="true"), {"args": "true"}),
        (instance("dataclass", __name__, "Finalized"), {}),
        (instance("namedtuple", "os", "system", command="true"), ("true",)),
        (instance("enum", "builtins", "print", name="A", value=1), 1),
    ],
)
def test_a_store_cannot_choose_an_import_or_a_call(node, plain):
    CALLS.clear()
    with pytest.raises(deltadeck.StateError, match="not defined here; import or define it"):
        tree.unflatten(node, None)
    assert tree.unflatten(node, None, stand_ins=True) == plain
    assert "this" not in sys.modules
    assert not CALLS


@pytest.mark.parametrize(
    "node",
    [
        instance("enum", __name__, "Phase", name="GONE", value=1),
        instance("namedtuple", __name__, "Pair", left=1),
        instance("dataclass", __name__, "Key", name="a", gone=1),
        instance("dataclass", __name__, "Config", rates=1),
    ],
)
def test_a_class_that_has_changed_is_named(node):
    with pytest.raises(deltadeck.StateError, match=rf"{node.parts[1]} was saved with .* but now"):
        tree.unflatten(node, None)


def test_a_field_that_was_added_takes_its_default():
    assert tree.unflatten(instance("dataclass", __name__, "Config.Inner"), None) == Config.Inner(1)


def test_a_dataclass_that_could_not_come_back_is_refused_when_saved():
    with pytest.raises(deltadeck.StateError, match="Finalized, which cannot be stored"):
        stored(Finalized())
