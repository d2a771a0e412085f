"""The same sequence of periods in one process, with no checkpoint: what `retrain.py` must equal."""

import argparse
import copy
import sys
from pathlib import Path

import torch
from periods import CHECKPOINT_EVERY, Period, Recommender, read_periods

from deltadeck import DeltaDeckError
from deltadeck.demo.model import digest

Trained = tuple[Recommender, torch.optim.Optimizer]


def report(period: Period, step: int, model: Recommender, optimizer: torch.optim.Optimizer) -> None:
    print(
        f"period {period.number}: {period.users:,} users, {period.films:,} films; best step {step}"
        f" of {period.steps}, RMSE {period.rmse(model):.4f},"
        f" digest {digest(model, optimizer)[:16]}",
        flush=True,
    )


@torch.no_grad()
def take_over(old: Trained, new: Trained) -> None:
    """Copy the old rows of each table and of its optimizer state, as a warm start does."""
    for name, source in old[0].named_parameters():
        target = new[0].get_parameter(name)
        target[: len(source)] = source
        new[1].state[target]["sum"][: len(source)] = old[1].state[source]["sum"]
        new[1].state[target]["step"].copy_(old[1].state[source]["step"])


def train(period: Period, start: Trained | None) -> Trained:
    trained = period.build()
    if start:
        take_over(start, trained)
    scores, best = {}, trained
    for step in range(1, period.steps + 1):
        period.train_step(*trained, step - 1)
        if step % CHECKPOINT_EVERY == 0 or step == period.steps:
            scores[step] = period.rmse(trained[0])
            if min(scores, key=scores.get) == step:
                best = copy.deepcopy(trained)
    report(period, min(scores, key=scores.get), *best)
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="MovieTweetings or MovieLens ratings")
    try:
        best = None
        for period in read_periods(parser.parse_args().ratings_file):
            best = train(period, best)
    except DeltaDeckError as error:
        sys.exit(f"error: {error}")
