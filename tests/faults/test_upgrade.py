"""A store of format 1 opens as it is, and is converted only on purpose, at no risk."""

import itertools
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest

import deltadeck
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels, timeline
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import records
from tests.catalog.watching import Watched, contents
from tests.exact import assert_same, deep_copy
from tests.faults.crashes import EAGER
from tests.faults.damage import verify
from tests.faults.litter import litter
from tests.faults.operations import MOMENTS, Dying
from tests.faults.released import STORES, state_at
from tests.programs import cli, steps
from tests.train.models import Holder

UPGRADE = replace(EAGER, upgrade=True)


def copy_to(uri):
    return open_store(shutil.copytree(STORES / "0.1.0", uri))


def test_reading_changes_nothing_and_writing_is_refused_with_the_way_out(folder_uri):
    store = copy_to(folder_uri)
    before = contents(folder_uri)
    assert verify(folder_uri) is None and steps(folder_uri) == [1, 2, 3, 4, 5, 6]
    assert "reads" in cli("merge", folder_uri, "--dry-run").stdout
    for write in (lambda: run.merge(store, EAGER), lambda: labels.tag(store, "prod", 1)):
        with pytest.raises(deltadeck.StoreError, match=r"format 1.*merge --upgrade"):
            write()
    assert contents(folder_uri) == before


def test_a_listing_that_lags_is_not_taken_for_an_empty_store(folder_uri):
    copy_to(folder_uri)
    with pytest.raises(deltadeck.StoreError, match="does not list it yet"):
        Catalog(Watched(folder_uri, listing=set()))


def test_a_run_goes_on_without_writing_its_rows_again(folder_uri, enter_pod):
    store = copy_to(folder_uri)
    enter_pod(folder_uri)
    state = {name: Holder(**held) for name, held in state_at(0, timeline=2).items()}
    with deltadeck.Checkpointer(state, folder_uri) as ckpt:
        ckpt.restore()
        state["table"].value[5] = 7
        ckpt.step()
    catalog = Catalog(store)
    assert sum(catalog.manifest(catalog.head).ranks[0].written.values()) == 36
    assert_same(deltadeck.load(folder_uri), deep_copy(state))


def test_conversion_takes_the_names_that_the_old_release_needs_next(folder_uri):
    store = copy_to(folder_uri)
    cli("merge", folder_uri, "--upgrade")
    # Its merges would create the first, and its writers stop when they find the second.
    for key in ("catalog/ledger-000000000002", "catalog/timeline-00000003"):
        assert records.unpack(store.uri, key, store.get(key, 1 << 20))[0] == 2


@pytest.mark.parametrize("work", ["claim", "merge"])
@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.soak)])
def test_a_crash_at_any_point_of_a_conversion_is_harmless(tmp_path, work, stride):
    def whole(uri):
        listed = steps(uri)
        assert {1, 2, 3, 4, 5, 6} == set(listed)
        for step in listed:
            assert_same(deltadeck.load(uri, step), state_at(step, timeline=2))

    for number, moment in zip(itertools.count(0, stride), itertools.cycle(MOMENTS)):
        store = copy_to(f"{tmp_path}/{number}")
        dying = Dying(store, number, moment)
        with suppress(deltadeck.StoreError):
            if work == "claim":
                timeline.claim(dying, Catalog(store).head, ranks=1)
            else:
                run.merge(dying, UPGRADE)
        whole(store.uri)
        run.merge(store, UPGRADE)
        whole(store.uri)
        assert not litter(store)
        if not dying.died_at:
            break
    assert number > 10


def test_merges_keep_its_kept_save_and_free_all_else(folder_uri):
    store = copy_to(folder_uri)
    run.merge(store, replace(UPGRADE, retention=deltadeck.Retention(keep_last=1, keep_for="0s")))
    assert steps(folder_uri) == [1, 6] and not litter(store) and verify(folder_uri) is None
    assert_same(deltadeck.load(folder_uri, 1), state_at(1, timeline=1))
