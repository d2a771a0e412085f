"""Works out what a store holds in vain, apart from the merges' own bookkeeping."""

from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.indexes import Chain, IndexReader


def litter(store):
    """The objects that neither a listed checkpoint nor a newer timeline needs."""
    catalog, reader = Catalog(store), IndexReader(store)
    ledger = catalog.ledger
    pins = [t.pin for t in ledger.timelines if t.pin and t.number > ledger.frontier.timeline]
    needed = {ledger.history, ledger.usage}
    for checkpoint in (*catalog.everything(), *pins):
        for rank in range(checkpoint.ranks):
            needed |= Chain(reader, rank).objects(checkpoint)
    return store.list("objects") - needed
