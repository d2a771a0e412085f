import pytest
import torch

import deltadeck
from deltadeck.cli.main import app

FORGETFUL = {"keep_last": 1, "keep_for": "0s"}


def merge(uri):
    """A merge that leaves no garbage behind, without the cost of a process."""
    app(["merge", uri, "--grace", "0s"], standalone_mode=False)


def listed_steps(uri):
    return [checkpoint.step for checkpoint in deltadeck.Run(uri).checkpoints()]


class Trainer:
    """A table whose first row counts the steps, in a run that retains as little as it may."""

    def __init__(self, uri, **retention):
        self.table = torch.zeros(2000, 8)
        policy = deltadeck.Retention(**FORGETFUL, **retention)
        self.ckpt = deltadeck.Checkpointer({"table": self.table}, uri, every=1, retention=policy)
        self.ckpt.restore()

    def train(self, steps):
        for _ in range(steps):
            self.table[0] += 1
            self.ckpt.step()
        self.ckpt.wait()


@pytest.fixture
def trainer(pod, folder_uri):
    trainer = Trainer(folder_uri, keep_best=1, by="auc")
    with trainer.ckpt:
        yield trainer
