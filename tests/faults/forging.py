"""Changes stored records and gives them right checksums, as a bug or a forger would."""

from msgspec.structs import replace

from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.format import index, keys, records


def edit(store, key, kind, change):
    store.put(key, records.encode(key, change(records.fetch(store, key, kind))))


def edit_head(store, change, rank=0):
    """Change the `RankState` of the newest checkpoint, which no merge has reached."""
    catalog = Catalog(store)
    state = change(catalog.manifest(catalog.head).ranks[rank])
    stored = [number for number, shard in enumerate(state.shards) if not shard.copy_of]
    forged = index.from_shards(state.shards, state.tree, catalog.head, stored)
    key = keys.commit(catalog.head, rank)
    edit(store, key, index.Index, lambda old: replace(forged, totals=old.totals))
