"""Commits a large model's checkpoints through the real catalog, rank by rank, with no rows."""

import random
import time
from pathlib import Path

from benchmarks.metadata.rowless import NAMES, Objects, counts
from deltadeck.store.backends.probe import probe
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import Catalog
from deltadeck.store.catalog.commits import CommitEncoder
from deltadeck.store.format import keys, layers, nodes, records
from deltadeck.store.format.keys import Point
from deltadeck.store.format.nodes import Blob, Dict, Table
from deltadeck.store.format.records import Commit, RankState, Shard

MLPERF_ROWS = [
    *(40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10),
    *(2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36),
]
"""The tables of MLPerf's DLRMv2, whose rows are 128 floats."""
BYTES_PER_RANK = 10**13 // 1024
DIRTY = 0.04
_DENSE_TENSORS = 48


def tables(ranks):
    """The sharded tables: each weight, and the state that rowwise Adagrad keeps for it."""
    scale = BYTES_PER_RANK * ranks / (sum(MLPERF_ROWS) * 516)
    for number, rows in enumerate(MLPERF_ROWS):
        yield number, f"model.tables.{number}.weight", (int(rows * scale), 128)
        yield number, f"optimizer.tables.{number}.momentum", (int(rows * scale),)


def boxes(ranks, rank, sized_for=None):
    """A rank's shards: large tables are cut by rows over all ranks, and small ones lie on one."""
    for number, name, shape in tables(sized_for or ranks):
        whole = layers.whole_of(shape, "float32")
        if MLPERF_ROWS[number] >= 5000:
            start, stop = (whole.rows * r // ranks for r in (rank, rank + 1))
            yield name, shape, whole._replace(row=start, rows=stop - start)
        elif number % ranks == rank:
            yield name, shape, whole


class Run:
    def __init__(self, store, ranks):
        probe(store)
        self._store, self._ranks, self._seq = store, ranks, 0
        self._stamp = timeline.claim(store, None, ranks).stamp
        self._encoders = [CommitEncoder() for _ in range(ranks)]

    def checkpoint(self):
        self._seq += 1
        point = Point(1, self._seq)
        with Path(self._store.uri, NAMES).open("a") as names:
            for rank, encoder in enumerate(self._encoders):
                objects = Objects(lambda number, rank=rank: keys.part(point, rank, number))
                record = records.encode(keys.commit(point, rank), self._commit(rank, objects))
                timeline.commit(self._store, point, rank, record, self._stamp, encoder)
                names.writelines(name + "\n" for name in objects.names)
        Catalog(self._store).publish_roots()

    def _commit(self, rank, objects):
        first, rng, shards = self._seq == 1, random.Random(self._seq << 20 | rank), []
        for name, shape, box in boxes(self._ranks, rank):
            chunks = objects.add(box, counts(box, 1 if first else DIRTY))
            shards.append(
                Shard(name, "float32", shape, box, rng.getrandbits(64), chunks, not first)
            )
        sharded = [shard.name for shard in shards]
        for number in range(_DENSE_TENSORS):
            name, shape = f"model.dense.{number}", (1024, 512)
            box = layers.whole_of(shape, "float32")
            chunks, copy_of = ([], (0, name)) if rank else (objects.add(box, counts(box, 1)), None)
            shards.append(Shard(name, "float32", shape, box, self._seq, chunks, False, copy_of))
        # As in TorchRec, every rank lists every table of the model, but only its optimizer state.
        weights = [Table(n, True) for _, n, _ in tables(self._ranks) if n.startswith("model")]
        weights += [Table(shard.name) for shard in shards[len(sharded) :]]
        state = [Table(name, True) for name in sharded if name.startswith("optimizer")]
        trees = {
            "model": Dict("dict", [table.name for table in weights], weights),
            "optimizer": Dict("Scattered", [table.name for table in state], state),
            "loader": Dict("dict", ["position"], [self._seq * self._ranks + rank]),
            nodes.RNG: Blob(rng.randbytes(7500)),
        }
        written = sum(layers.stored_size(shard.box, shard.chunks) for shard in shards)
        return Commit(
            self._seq, time.time(), False, written, RankState(nodes.encode(trees), shards)
        )
