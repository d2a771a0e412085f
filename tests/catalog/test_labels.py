"""Tags, keeps and followers hold their checkpoints, also when they race with a merge."""

import itertools
from contextlib import suppress

import pytest
import torch

import deltadeck
from deltadeck import Retention
from deltadeck.merge.run import Options, merge
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format.keys import Point
from tests.catalog.watching import train
from tests.faults.sample import Sample
from tests.merge.test_interleaving import Interrupted
from tests.programs import steps

NEWEST = Options(retention=Retention(keep_last=1, keep_for="0s"), grace=0)
HOLDS = {
    "tag": lambda store: labels.tag(store, "prod", 2),
    "keep": lambda store: labels.edit(store, 2, keep=True),
    "follow": lambda store: labels.follow(store, "evaluator", Point(1, 1), 60).find(2),
}


@pytest.mark.parametrize("hold", HOLDS)
@pytest.mark.parametrize("first", ["merge", "hold"])
def test_a_hold_that_races_with_a_merge_keeps_its_checkpoint_or_fails(pod, tmp_path, hold, first):
    train(torch.zeros(300, 4), 3, rows=slice(None))
    sample, outcomes = Sample(tmp_path / "store", None), set()
    for operation in itertools.count(0, 3 if first == "merge" else 1):
        store, held, ran = sample.copy_to(f"{tmp_path}/{operation}"), [], []

        def holding(store, held=held):
            with suppress(deltadeck.NoCheckpoint):
                held.append(HOLDS[hold](store))

        outer, inner = (lambda store: merge(store, NEWEST), holding)[
            :: 1 if first == "merge" else -1
        ]
        outer(Interrupted(store, operation, lambda s=store, i=inner, r=ran: r.append(i(s))))
        if not ran:
            break
        assert steps(store.uri) == ([2, 3] if held else [3])
        assert not held or (deltadeck.load(store.uri, 2)["table"] == 2).all()
        outcomes.add(bool(held))
    assert outcomes == {True, False}


def test_a_save_with_the_ranked_metric_stays_only_while_it_is_among_the_best(pod, folder_uri):
    table, store = torch.zeros(4), open_store(folder_uri)
    policy = Retention(keep_last=1, keep_for="0s", keep_best=2, by="auc")
    with deltadeck.Checkpointer({"table": table}, retention=policy) as ckpt:
        for metrics in (
            {"auc": 0.7},
            {"loss": 1},
            {"auc": 0.9},
            {"auc": 0.6},
            {"auc": 0.8},
            {"auc": 0},
        ):
            ckpt.step()
            ckpt.save(metrics=metrics)
    labels.edit(store, 4, keep=True)
    merge(store, Options())
    assert steps(folder_uri) == [2, 3, 4, 5, 6] and Catalog(store).find("best").step == 3
    labels.edit(store, 6, metrics={"auc": 0.95})
    labels.edit(store, 2, keep=False)
    merge(store, Options())
    assert steps(folder_uri) == [3, 4, 6] and Catalog(store).find("best").step == 6
    assert not Catalog(store).ledger.edits


@pytest.mark.parametrize("name", ["", "best", "42", "a b", "-x", "é" * 200, None])
def test_a_tag_that_could_be_taken_for_something_else_is_refused(folder_uri, name):
    with pytest.raises(deltadeck.ConfigError, match="cannot be"):
        labels.tag(open_store(folder_uri), name, 1)
