"""The run behind `feature_stores/`, which holds all that format 2 added.

`python -m tests.faults.released_features` adds this release's store. Never change one that is
there, nor `state_at` and the classes here, whose names are stored.
"""

import argparse
import dataclasses
import datetime
import enum
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

import deltadeck
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels
from deltadeck.store.catalog.catalog import Catalog
from tests.faults.crashes import EAGER
from tests.train.models import Holder

STORES = Path(__file__).parent / "feature_stores"
ROWS = {1: 600, 2: 700, 3: 650, 4: 500, 5: 640}
"""The table grows and shrinks, before a merge and after it."""


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    left: int
    right: str


@dataclasses.dataclass
class Settings:
    rate: float


def state_at(step):
    table = torch.arange(ROWS[step] * 8, dtype=torch.float32).reshape(-1, 8)
    table[step::50] += step
    values = [Colour.RED, Pair(step, "é"), Settings(0.5), argparse.Namespace(seed=1)]
    parts = {
        "table": table,
        "many": {f"feature_{n:03d}": torch.full((2,), n) for n in range(100)},
        "vocabulary": {f"user_{n:06d}": n for n in range(6000 + step)},
        "values": [*values, datetime.date(2027, 1, step)],
        "mask": torch.tensor([0, -torch.inf, torch.nan if step == 4 else 1]),
    }
    return {name: {"value": value} for name, value in parts.items()}


def write(folder):
    state = {name: Holder(None) for name in state_at(1)}
    retention = deltadeck.Retention(keep_best=2, by="auc")
    with deltadeck.Checkpointer(state, folder, every=100, retention=retention) as ckpt:
        store = open_store(folder)
        for step in ROWS:
            for name, held in state_at(step).items():
                state[name].value = held["value"]
            ckpt.step()
            ckpt.save(metrics={"auc": 1 / (1 + abs(step - 2))})
            ckpt.wait()
            if step == 3:
                labels.tag(store, "prod", 1)
                labels.edit(store, 3, keep=True)
                run.merge(store, EAGER)
    labels.edit(store, 5, metrics={"loss": 0.25})
    labels.follow(store, "evaluator", Catalog(store).find(2).point, seconds=0)


if __name__ == "__main__":
    from tests.faults import released_features  # So that the classes have their stored names.

    released_features.write(STORES / version("deltadeck"))
