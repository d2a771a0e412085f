import math
from datetime import UTC, datetime

import pytest
import torch

import deltadeck
from tests.runs.conftest import listed_steps, merge


def test_tags_keeps_and_the_best_are_retained_until_they_are_let_go(trainer, folder_uri):
    trainer.train(6)
    run = deltadeck.Run(folder_uri)
    run.tag("prod", 1)
    run.keep(2)
    for step, auc in {3: 0.5, 4: torch.tensor(0.75), 5: math.nan}.items():
        run.record(step, auc=auc)
    merge(folder_uri)

    rows = [(c.step, c.tags, c.kept, c.metrics) for c in run.checkpoints()]
    assert rows == [
        (1, ["prod"], False, {}),
        (2, [], True, {}),
        (4, [], False, {"auc": 0.75}),
        (6, [], False, {}),
    ]
    assert deltadeck.load(folder_uri, "prod")["table"][0, 0] == 1
    assert abs((datetime.now(UTC) - run.checkpoint().time).total_seconds()) < 300

    run.tag("prod", "best")
    run.release(2)
    run.record(6, auc=0.9)
    merge(folder_uri)
    assert listed_steps(folder_uri) == [4, 6]
    run.untag("prod")
    merge(folder_uri)
    assert listed_steps(folder_uri) == [6]


def test_a_step_that_is_saved_again_keeps_its_tag_and_metrics(trainer, folder_uri):
    trainer.train(1)
    run = deltadeck.Run(folder_uri)
    run.tag("prod")
    run.record(1, loss=2)
    trainer.ckpt.save(metrics={"auc": 0.5})
    trainer.ckpt.wait()
    [only] = run.checkpoints()
    assert (only.tags, only.metrics) == (["prod"], {"loss": 2, "auc": 0.5})
    assert run.checkpoint("prod") == run.checkpoint(1) == only


def test_a_rollback_leaves_a_tag_on_the_abandoned_checkpoint(trainer, folder_uri):
    trainer.train(3)
    run = deltadeck.Run(folder_uri)
    run.tag("before", 2)
    trainer.ckpt.restore(1)
    trainer.train(1)
    rows = [(c.step, c.abandoned, c.tags) for c in run.checkpoints(abandoned=True)]
    assert rows == [(1, False, []), (2, True, ["before"]), (3, True, []), (2, False, [])]
    assert run.checkpoint("before").abandoned


def test_a_mistake_names_its_cause_and_changes_nothing(trainer, folder_uri):
    trainer.train(2)
    run = deltadeck.Run(folder_uri)
    run.tag("prod", 1)
    before = run.checkpoints()
    mistakes = {
        "no checkpoint of step 7": lambda: run.tag("prod", 7),
        "no tag 'prdo'; its tags are prod": lambda: run.untag("prdo"),
        "a tag cannot be '12'": lambda: run.tag("12", 1),
        "step is 1.5": lambda: run.keep(1.5),
        "'auc' is not one real number": lambda: run.record(1, loss=1, auc="high"),
        "no metric to record": lambda: run.record(1),
        "has the metric 'auc'": lambda: run.tag("prod", "best"),
        "follower's name cannot be 'a b'": lambda: run.follow("a b"),
        "hold is 60": lambda: run.follow("a", hold=60),
        "poll is 0": lambda: run.follow("a", poll="0s"),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(deltadeck.DeltaDeckError, match=cause):
            mistake()
    assert run.checkpoints() == before
