"""Cuts ratings into periods, and makes each period's model. Nothing here uses a checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from deltadeck.demo.ratings import Rows
from deltadeck.demo.reader import read_ratings

PERIODS = 3
POPULARITY_SINCE = 2
"""The period in which the model gains a feature: how often the film had been rated before."""
BATCH_SIZE = 256
EPOCHS = 3
CHECKPOINT_EVERY = 60
_DIMENSIONS = 16
_POPULARITY_BUCKETS = 12

Batch = dict[str, torch.Tensor]


class Recommender(nn.Module):
    """A score is the mean, plus a bias for each feature, plus the product of two factors."""

    def __init__(self, users: int, films: int, popularity: bool, mean: float) -> None:
        super().__init__()
        self.mean = mean
        self.users = nn.Embedding(users, 1 + _DIMENSIONS, sparse=True)
        self.films = nn.Embedding(films, 1 + _DIMENSIONS, sparse=True)
        self.popularity = nn.Embedding(_POPULARITY_BUCKETS, 1, sparse=True) if popularity else None
        for weight in self.parameters():
            nn.init.uniform_(weight, -0.02, 0.02)

    def forward(self, batch: Batch) -> torch.Tensor:
        """Each rating's squared error."""
        user, film = self.users(batch["user"]), self.films(batch["film"])
        score = self.mean + user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]).sum(dim=1)
        if self.popularity is not None:
            score = score + self.popularity(batch["popularity"])[:, 0]
        return (score - batch["score"]).square()


@dataclass(frozen=True)
class Period:
    number: int
    training: Batch
    held_out: Batch
    users: int
    """How many users have been seen by the end of this period. Likewise `films`."""
    films: int
    mean: float

    @property
    def batches(self) -> int:
        return -(-len(self.training["score"]) // BATCH_SIZE)

    @property
    def steps(self) -> int:
        return EPOCHS * self.batches

    def build(self) -> tuple[Recommender, torch.optim.Optimizer]:
        """A seeded model for this period's vocabulary and features, and its optimizer."""
        torch.set_num_threads(1)  # The order of a sum depends on how many threads share it.
        torch.manual_seed(self.number)
        torch.sparse.check_sparse_tensor_invariants.disable()
        model = Recommender(self.users, self.films, self.number >= POPULARITY_SINCE, self.mean)
        return model, torch.optim.Adagrad(model.parameters(), 0.3, initial_accumulator_value=16.0)

    def train_step(self, model: Recommender, optimizer: torch.optim.Optimizer, step: int) -> None:
        """The step alone decides the batch, so there is no loader to checkpoint."""
        start = step % self.batches * BATCH_SIZE
        batch = {name: column[start : start + BATCH_SIZE] for name, column in self.training.items()}
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    @torch.no_grad()
    def rmse(self, model: Recommender) -> float:
        return float(model(self.held_out).mean().sqrt())


def read_periods(path: Path) -> list[Period]:
    """Equal parts of the ratings in time order, numbered from 1. Every tenth is held out."""
    ratings = read_ratings(path)
    users, films = _by_first_appearance(ratings.users), _by_first_appearance(ratings.items)
    parts = np.array_split(np.arange(len(ratings)), PERIODS)
    mean = float(ratings.scores[parts[0]].mean(dtype="float64"))
    periods = []
    for number, part in enumerate(parts, start=1):
        seen = np.bincount(films[: part[0]], minlength=ratings.item_count)
        popularity = np.log2(1 + seen[films]).astype(np.int64).clip(max=_POPULARITY_BUCKETS - 1)
        columns = {"user": users, "film": films, "popularity": popularity, "score": ratings.scores}
        training, held_out = (
            {name: torch.from_numpy(column[rows]) for name, column in columns.items()}
            for rows in (part[part % 10 != 1], part[part % 10 == 1])
        )
        sizes = (int(ids[: part[-1] + 1].max()) + 1 for ids in (users, films))
        periods.append(Period(number, training, held_out, *sizes, mean))
    return periods


def _by_first_appearance(ids: Rows) -> Rows:
    """Number ids as they turn up, so that a table grows only at its end."""
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]
