import shutil
from importlib.metadata import version

import pytest

import deltadeck
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from tests.exact import assert_same, deep_copy
from tests.faults import released_features
from tests.faults.crashes import EAGER
from tests.faults.damage import verify
from tests.faults.released import STORES, state_at
from tests.train.models import Holder


@pytest.fixture(params=sorted(path.name for path in STORES.iterdir()))
def released(request, folder_uri):
    return shutil.copytree(STORES / request.param, folder_uri)


def test_this_release_has_a_store_for_later_ones_to_open():
    assert (STORES / version("deltadeck")).is_dir(), "run python -m tests.faults.released"


def test_every_checkpoint_of_a_released_store_restores_exactly(released):
    listed = Catalog(open_store(released)).everything()
    assert [(c.point.timeline, c.step, c.keep) for c in listed] == [
        *((1, 1, True), (1, 2, False), (1, 3, False)),
        *((2, step, False) for step in range(3, 7)),
    ]
    for step in range(1, 7):
        assert_same(deltadeck.load(released, step), state_at(step, timeline=2))
    assert verify(released) is None


def test_a_released_store_is_resumed_written_and_merged(released, enter_pod):
    enter_pod(released)
    state = {name: Holder(**held) for name, held in state_at(0, timeline=2).items()}
    with deltadeck.Checkpointer(state, released) as ckpt:
        assert ckpt.restore() == 6
        assert_same(deep_copy(state), state_at(6, timeline=2))
        state["table"].value[5] = 7
        ckpt.step()
    assert run.merge(open_store(released), EAGER).deleted_objects
    assert_same(deltadeck.load(released), deep_copy(state))
    assert_same(deltadeck.load(released, 1), state_at(1, timeline=1))


@pytest.mark.parametrize("release", sorted(p.name for p in released_features.STORES.iterdir()))
def test_all_that_format_2_added_opens_as_it_was_stored(release):
    uri = released_features.STORES / release
    for step in released_features.ROWS:
        assert_same(deltadeck.load(uri, step), released_features.state_at(step))
    listed = deltadeck.Run(uri).checkpoints()
    assert [(c.step, c.kept, list(c.tags), c.finite) for c in listed] == [
        *((1, False, ["prod"], True), (2, False, [], True), (3, True, [], True)),
        *((4, False, [], False), (5, False, [], True)),
    ]
    catalog = Catalog(open_store(uri))
    assert listed[-1].metrics == {"auc": 0.25, "loss": 0.25}
    assert catalog.followers["evaluator"].place == catalog.find("best").point == (1, 2)
