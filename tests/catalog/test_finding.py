"""Readers find what is new by name: cheaply, and whatever a listing says."""

import shutil

import pytest
import torch

import deltadeck
from deltadeck.merge.run import Options, merge
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog import labels, ledgers, timeline
from deltadeck.store.catalog.catalog import Catalog
from tests.catalog.watching import Watched, train


def turn_over_the_ledgers(store):
    for number in range(3 * ledgers.KEPT_LEDGERS):
        labels.tag(store, f"tag-{number}", None)
    assert not store.exists("catalog/ledger-000000000001")


def test_a_listing_of_any_earlier_moment_hides_no_checkpoint(pod, folder_uri):
    table, store, listings = torch.zeros(4), open_store(folder_uri), [set()]
    for events in range(1, 5):
        train(table, 3)
        listings.append(store.list("catalog"))
        if events == 2:
            merge(store, Options(grace=0))
        if events == 3:
            turn_over_the_ledgers(store)
        assert {Catalog(Watched(folder_uri, old)).find().step for old in listings} == {3 * events}


def test_a_claim_is_refused_if_the_restore_took_a_used_store_for_empty(pod, folder_uri):
    table = torch.zeros(4)
    with deltadeck.Checkpointer({"table": table}, every=1) as ckpt:
        ckpt.step()
        ckpt.wait()
        with pytest.raises(deltadeck.StateError, match=r"was empty .* now holds step 1"):
            timeline.claim(open_store(folder_uri), None, 1, assumed=None)
        ckpt.step()
    assert Catalog(open_store(folder_uri)).find().step == 2


def test_an_idle_poll_is_three_small_requests_and_every_kind_of_news_ends_it(pod, folder_uri):
    table, store = torch.zeros(4), Watched(folder_uri)

    def make_anew():
        shutil.rmtree(folder_uri)
        train(table, 1)

    def fall_behind():
        for _ in range(ledgers.KEPT_LEDGERS * 2):
            train(table, 1)
            merge(store, Options(grace=0))

    train(table, 1)
    catalog = Catalog(store)
    for news, step in (
        (make_anew, 1),
        (lambda: train(table, 2), 3),
        (lambda: labels.tag(store, "prod", 2), 3),
        (lambda: merge(store, Options(grace=0)), 3),
        (fall_behind, 3 + ledgers.KEPT_LEDGERS * 2),
    ):
        store.requests.clear()
        assert catalog.refreshed() is catalog
        assert sorted(store.requests) == ["exists", "exists", "read"]
        news()
        catalog, before = catalog.refreshed(), catalog
        assert catalog is not before and catalog.find().step == step


def test_a_change_to_a_ledger_that_is_long_gone_does_not_count(pod, folder_uri):
    store = open_store(folder_uri)
    train(torch.zeros(4), 1)
    stale = Catalog(store)
    turn_over_the_ledgers(store)
    assert not ledgers.append(store, stale.found, stale.ledger)
    assert len(stale.refreshed().tags) == 3 * ledgers.KEPT_LEDGERS


def test_restarts_leave_nothing_behind_in_the_catalog(pod, folder_uri):
    table, store = torch.zeros(4), open_store(folder_uri)
    for _ in range(40):
        timeline.claim(store, Catalog(store).head, 1) if table.any() else train(table, 1)
    train(table, 1)
    merge(store, Options(grace=0))
    assert len(store.list("catalog")) <= 4 * ledgers.KEPT_LEDGERS + 5
    assert [c.step for c in Catalog(store).lineage()] == [1, 2]
