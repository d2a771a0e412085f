"""The id maps of TorchRec's managed-collision tables, which are stored in the order of their rows.

TorchRec keeps each shard's map sorted by id, so one new id shifts nearly all of it. In row order,
only that id's entry changes. Whoever hands out a state dict sorts the map again.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from deltadeck.store.format.records import Shard

IDS, ROWS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
NO_ID = np.iinfo(np.int64).max
"""The id of a row that is free."""


def map_prefix(name: str) -> str | None:
    """If this table is a column of an id map, the prefix that all its columns have."""
    module, _, last = name.rpartition(".")
    if last.startswith("_mch_") and "._managed_collision_modules." in module:
        return module + "."
    return None


def sorting(
    ids: NDArray[np.int64], rows: NDArray[np.int64], shards: Sequence[Shard]
) -> NDArray[np.int64]:
    """The indices that put a whole stored map in TorchRec's order. Some maps are stored so."""
    order = np.arange(len(ids))
    for shard in shards:
        own = slice(shard.box.row, shard.box.row + shard.box.rows)
        if np.array_equal(rows[own], order[own]):
            order[own] = shard.box.row + np.argsort(ids[own], kind="stable")
    return order
