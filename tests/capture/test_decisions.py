"""The pure parts of a checkpoint: what the ranks do next, and which of them writes a shard."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltadeck.train.capture import owners
from deltadeck.train.capture.decision import Action, History, Vote, decide, remember, vote

CAPACITY = 100


def attempts(backlogs, failing=False):
    """The actions of one rank whose periodic attempts leave these backlogs."""
    history, actions = History(), []
    for backlog in backlogs:
        own = vote(history, backlog, failing)
        actions.append(decide(own, periodic=True))
        committed = actions[-1] is not Action.PRECOPY
        history = remember(history, own, backlog or 0, CAPACITY, True, committed)
    return [action.name.lower() for action in actions]


def test_a_precopy_goes_on_while_its_backlog_shrinks():
    assert attempts([1000, 500, 200, None]) == ["precopy"] * 3 + ["commit"]


def test_after_a_precopy_that_diverged_training_blocks_at_once_until_a_delta_fits():
    expected = ["precopy", "block", "block", "commit", "precopy"]
    assert attempts([1000, 990, 1000, None, 1000]) == expected


def test_only_a_save_that_was_asked_for_blocks_on_a_failing_store():
    assert attempts([1000] * 3, failing=True) == ["precopy"] * 3
    assert decide(Vote(True, False, True), periodic=False) is Action.BLOCK


def holdings(shards, step=1):
    places, digests, comparable = np.array(shards, np.uint64).reshape(-1, 3).T
    return owners.Holdings(step, places, digests, comparable.astype(bool))


SHARD = st.tuples(st.sampled_from([0, 1, 2, 2**64 - 1]), st.sampled_from([0, 2**63]), st.booleans())


@given(st.lists(st.lists(SHARD, unique_by=lambda shard: shard[0]), min_size=1, max_size=5))
def test_equal_shards_go_to_the_first_rank_that_has_them(ranks):
    answers = owners.assign([holdings(shards) for shards in ranks])
    every = [shard for shards in ranks for shard in shards]
    places = Counter(place for place, _, _ in every)
    for shards, answer in zip(ranks, answers, strict=True):
        for shard, owner, exclusive in zip(shards, answer.owners, answer.exclusive, strict=True):
            holders = [r for r, theirs in enumerate(ranks) for s in theirs if s[:2] == shard[:2]]
            assert owner == holders[0]
            assert exclusive == (places[shard[0]] == 1)
        assert answer.provisional == any(places[s[0]] > 1 and not s[2] for s in every)


def test_ranks_at_different_steps_are_refused():
    with pytest.raises(owners.OutOfStep, match="steps 1 to 2"):
        owners.assign([holdings([], 1), holdings([], 2)])
