"""Gives the ids of a stored managed-collision table rows in today's, of any size or plan."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from deltadeck.errors import StateError
from deltadeck.store.backends.interface import Store
from deltadeck.store.format.records import Shard
from deltadeck.train.restore.adapting.transfers import Numbers, RowMap, StoredTensor
from deltadeck.train.restore.source import Source
from deltadeck.train.state.adapters import IdMap
from deltadeck.train.state.snapshot import Snapshot
from deltadeck.verify.id_order import IDS, NO_ID, ROWS
from deltadeck.verify.tables import Region, proved_regions

_SEGMENTS = "_output_segments_tensor"
"""It says where today's shards begin, so it stays the program's."""


class Rekeyed(NamedTuple):
    """This rank's part of a table, with the stored ids that are sent to it."""

    old_rows: RowMap
    """For the table's vectors, and their optimizer state."""
    tensors: dict[str, Numbers | None]
    """The local values of the map's own tensors, by today's names. None keeps the program's."""

    def write(self, live: Snapshot) -> None:
        for name, values in self.tensors.items():
            if values is not None:
                live.pieces[name][0].tensor.copy_(torch.from_numpy(values))


def rekey(
    store: Store,
    source: Source,
    live: Snapshot,
    member: str,
    own: IdMap,
    origin: Callable[[str], str],
) -> Rekeyed:
    """Plan one table. `origin` gives the stored name for one of today's."""
    prefix = f"{member}.{own.prefix}"
    names = [name for name in live.tensors if name.startswith(prefix)]
    columns = [name for name in names if name.startswith(prefix + "_mch_")]
    stored = {name: StoredTensor(source, origin(name), rank=source.rank or 0) for name in names}

    # Any stored shard may hold ids of this rank's, but only one shard is in memory at a time.
    found: dict[str, list[Numbers]] = {name: [np.empty(0, np.int64)] for name in columns}
    shards = sorted(stored[prefix + IDS].shards(), key=lambda shard: shard.box)
    for shard in shards:
        ids = _read(store, shard)
        mine = ids != NO_ID
        mine[mine] = own.owns(torch.from_numpy(ids[mine])).numpy()
        for name in columns if mine.any() else ():
            [column] = [s for s in stored[name].shards([shard.box]) if s.box == shard.box]
            found[name].append((ids if name == prefix + IDS else _read(store, column))[mine])
    kept = {name: np.concatenate(parts) for name, parts in found.items()}
    count, order = len(kept[prefix + IDS]), np.argsort(kept[prefix + ROWS])
    if count >= own.rows:
        raise StateError(
            f"{count:,} ids of {member}.{own.table} at step {source.step} belong to the shard at"
            f" row {own.first_row:,}, which has room for {own.rows - 1:,}; use the ranks that"
            " saved it, or warm-start a larger table"
        )

    old = np.full(own.rows, -1)
    old[:count] = kept[prefix + ROWS][order]
    # Ids that have no row share a shard's last one.
    height = live.tensors[prefix + IDS][0].size(0)
    last = shards[own.first_row * len(shards) // height].box
    old[-1] = last.row + last.rows - 1
    tensors: dict[str, Numbers | None] = {}
    for name in names:
        if name in columns:
            tensors[name] = values = np.full(own.rows, NO_ID if name == prefix + IDS else 0)
            values[:count] = kept[name][order]
        else:
            keep = name == prefix + _SEGMENTS
            tensors[name] = None if keep else _read(store, stored[name].shards()[0])
    tensors[prefix + ROWS] = np.arange(own.first_row, own.first_row + own.rows)
    return Rekeyed(lambda rows: old[rows - own.first_row], tensors)


def _read(store: Store, shard: Shard) -> Numbers:
    if shard.dtype != "int64" or len(shard.shape) != 1:
        raise StateError(f"{shard.name} is no column of an id map: it is {shard.dtype}")
    column = np.empty(shard.box.rows, np.int64)
    for _, box, matrix in proved_regions(store, [Region([shard], shard.box)]):
        column[box.row - shard.box.row :][: box.rows] = matrix.view(np.int64)[:, 0]
    return column
