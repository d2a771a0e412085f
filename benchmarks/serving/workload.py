"""A store with one table, and ids that follow a Zipf law."""

from contextlib import contextmanager

import numpy as np
import torch

import deltadeck
from deltadeck.serve.cache.host import set_bytes
from deltadeck.serve.cache.host_kernels import WAYS
from deltadeck.serve.cache.index import Index
from deltadeck.serve.cache.sets import SLOT_BYTES

TABLE, IDS = "table", "ids"
EXPONENTS = 1.05, 1.2
SHARES = 0.01, 0.1, 0.5
WARM_UP = 6_000_000


class Run:
    """A table with a raw id for each row, and the trainer that checkpoints them."""

    def __init__(self, folder, rows, dim):
        self.uri, self.disk, self.step = folder / "store", folder / "disk", 0
        self.table, self.ids = torch.empty(rows, dim).uniform_(), torch.randint(1 << 62, (rows,))
        state = {TABLE: self.table, IDS: self.ids}
        self.checkpointer = deltadeck.Checkpointer(state, self.uri, every=10**9)

    def change(self, rows):
        """Change some rows, and return the step once its checkpoint is committed."""
        self.table[rows] += 1
        self.checkpointer.step()
        self.checkpointer.save()
        self.checkpointer.wait()
        self.step += 1
        return self.step


@contextmanager
def trained(folder, rows, dim):
    run = Run(folder, rows, dim)
    with run.checkpointer:
        run.change([])
        yield run


def cache_size(table, share, device="cpu"):
    rows, width = int(share * len(table)), table[0].nbytes
    return rows * set_bytes(width) // WAYS if device == "cpu" else rows * (width + SLOT_BYTES)


@contextmanager
def warm_server(run, zipf, share, **options):
    """A server on the CPU whose cache holds this share of the table's rows."""
    size = cache_size(run.table, share)
    if "keys" in options:  # The index may take up to half.
        index = Index.bytes_for(len(run.ids))
        size = max(size, index) + index
    options |= {"device": "cpu", "tables": TABLE, "disk": run.disk, "host_cache": size}
    with deltadeck.EmbeddingServer(run.uri, **options) as server:
        for ids in zipf.draw(WARM_UP).split(26_000):
            server.lookup(TABLE, ids, by_row=True)
        yield server


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Zipf:
    """Independent draws. The popular rows are scattered over the table."""

    def __init__(self, rows, exponent):
        self._random = np.random.default_rng(0)
        odds = np.arange(1, rows + 1) ** -exponent
        self._odds, self._rows = odds / odds.sum(), self._random.permutation(rows)

    def draw(self, count):
        ids = np.repeat(self._rows, self._random.multinomial(count, self._odds))
        self._random.shuffle(ids)
        return torch.from_numpy(ids)

    def distinct(self, count):
        """So many different rows, as that many lookups would first reach."""
        arrivals = self._random.exponential(1 / self._odds)
        return torch.from_numpy(self._rows[arrivals.argpartition(count)[:count]])
