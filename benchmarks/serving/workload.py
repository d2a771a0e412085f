"""A store with one table, and ids that follow a Zipf law."""

from contextlib import contextmanager

import numpy as np
import torch

import deltadeck
from deltadeck.serve.cache.sets import SLOT_BYTES

TABLE = "table"
EXPONENTS = 1.05, 1.2
SHARES = 0.01, 0.1, 0.5


@contextmanager
def trained(uri, rows, dim):
    """Gives the table, and a function that checkpoints it and returns once that is committed."""
    table = torch.empty(rows, dim).uniform_()
    with deltadeck.Checkpointer({TABLE: table}, uri, every=10**9) as checkpointer:

        def commit():
            checkpointer.step()
            checkpointer.save()
            checkpointer.wait()

        commit()
        yield table, commit


def cache_size(table, share):
    return int(share * len(table)) * (table[0].nbytes + SLOT_BYTES)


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
