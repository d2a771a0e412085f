import re
from contextlib import suppress

import pytest

import deltadeck
from deltadeck.merge import run
from deltadeck.merge.planner import Bound
from deltadeck.merge.tasks import Receipt
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import keys, records
from tests.faults.crashes import EAGER
from tests.faults.damage import damage_drill, verify
from tests.faults.litter import litter
from tests.faults.workload import History, Life, listed_steps
from tests.programs import cli


def newest(store, folder):
    return max(key for key in store.list(folder) if keys.OBJECT.fullmatch(key))


def test_damage_gives_the_exact_state_or_names_the_object_and_the_way_out(sample, folder_uri):
    assert damage_drill(sample, folder_uri, seed=1, harms_each=1).total() == len(sample.objects)


def test_verify_exits_with_1_and_names_the_object(sample, folder_uri):
    store = sample.copy_to(folder_uri)
    key = newest(store, keys.OBJECTS)
    store.delete([key])
    done = cli("verify", folder_uri, check=False)
    assert done.returncode == 1
    assert f"{key} is missing; the newest step that still restores is 10" in done.stderr


@pytest.mark.parametrize("kind", ["commit", "manifest", "rows"])
def test_a_run_that_goes_back_past_damage_lists_merges_and_verifies_again(
    folder_uri, enter_pod, kind
):
    history = History()
    enter_pod(folder_uri)
    with Life(folder_uri, history, salt=1) as life:
        life.train(6)
    store = open_store(folder_uri)
    if kind == "manifest":
        run.merge(store, EAGER)
    head = Catalog(store).find()
    key = {"commit": keys.commit(head.point, 0), "manifest": keys.index(head.base or "", 0)}.get(
        kind
    )
    store.put(key or newest(store, keys.OBJECTS), b"rot")
    with suppress(deltadeck.Damaged):  # A merge that meets damaged rows leaves its plan behind.
        run.merge(store, run.Options(bound=Bound(reads=1)))
    with pytest.raises(deltadeck.Damaged) as caught:
        deltadeck.load(folder_uri)
    step = int(re.search(r"still restores is (\d+)", str(caught.value))[1])
    with Life(folder_uri, history, salt=2, step=step) as life:
        life.train(4)
        life.secure()
    assert listed_steps(folder_uri)[-1] == step + 4
    assert run.merge(store, EAGER).published
    history.audit(folder_uri)
    # Damaged rows stay listed as abandoned, since only reading them all would tell.
    assert bool(verify(folder_uri)) == (kind == "rows")


@pytest.mark.parametrize("lost", ["plan", "receipt", "output"])
def test_damage_to_an_unfinished_merge_is_never_published(unfinished, folder_uri, lost):
    store = unfinished.copy_to(folder_uri)
    receipt = keys.receipt(2, 0)
    if lost == "output":
        store.delete([records.fetch(store, receipt, Receipt).outputs[0][0].object])
    else:
        store.put(keys.plan(2) if lost == "plan" else receipt, b"rot")
    run.merge(store, EAGER)
    unfinished.history.audit(folder_uri)
    assert not litter(store)
