"""A Lightning job with all that a resume can get wrong. Also a program: `fit URI OUT`."""

import os
import signal
import sys

import lightning
import pytest
import torch
import torchmetrics
from torchdata.stateful_dataloader import StatefulDataLoader

from deltadeck import StateError
from deltadeck.lightning import DeltaCheckpoint
from deltadeck.train.termination import termination
from tests.exact import deep_copy

EXAMPLES = torch.utils.data.TensorDataset(torch.arange(48) * 7 % 100, torch.arange(48.0) % 5)


class Stream(torch.utils.data.IterableDataset):
    """Has no length, so Lightning fetches a batch ahead."""

    def __iter__(self):
        return (EXAMPLES[number] for number in range(len(EXAMPLES)))


class Crash(Exception):
    pass


class Recommender(lightning.LightningModule):
    def __init__(self, interrupt=lambda module: None):
        super().__init__()
        self.interrupt, self.batches = interrupt, 0
        self.items, self.head = torch.nn.Embedding(100, 8), torch.nn.Linear(8, 1)
        self.register_buffer("temperature", torch.ones(()))
        self.epochs_ended = 0

    def loss(self, batch):
        hidden = torch.dropout(self.items(batch[0]) * self.temperature, 0.2, self.training)
        return (self.head(hidden)[:, 0] - batch[1]).square().mean()

    def training_step(self, batch):
        self.interrupt(self)
        self.batches += 1
        return self.loss(batch)

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.interrupt(self)
        self.log("loss", self.loss(batch), sync_dist=True)

    def on_train_epoch_start(self):
        self.temperature *= 0.9 + torch.rand(()) / 10

    def on_train_epoch_end(self):
        self.epochs_ended += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs_ended"] = self.epochs_ended

    def on_load_checkpoint(self, checkpoint):
        self.epochs_ended = checkpoint["epochs_ended"]

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.Adam(self.parameters(), 0.01), torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9)},
            {"scheduler": plateau, "monitor": "loss"},
        ]


class TwoOptimizers(Recommender):
    """Sparse tables and dense layers, as recommenders usually train them."""

    def __init__(self, interrupt):
        super().__init__(interrupt)
        self.automatic_optimization, self.items.sparse = False, True

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        # The dense layers step at every third batch, and carry their gradients until then.
        for optimizer in self.optimizers()[: 1 + (self.trainer.fit_loop.batch_idx % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        sparse = torch.optim.SparseAdam(self.items.parameters(), 0.01)
        return sparse, torch.optim.Adam(self.head.parameters(), 0.01)


class Watching(Recommender):
    """Goes by its training metrics, which an epoch sums up."""

    def __init__(self, interrupt):
        super().__init__(interrupt)
        self.seen = torchmetrics.CatMetric()
        self.error = torchmetrics.MeanSquaredError()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.seen.update(loss.detach())
        self.error(batch[1] + loss.detach(), batch[1])
        self.log_dict({"mean": loss, "error": self.error}, on_step=False, on_epoch=True)
        self.log("worst", loss, on_step=True, on_epoch=True, reduce_fx="max")
        return loss

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        total = logged["mean"] + logged["error"] + logged["worst_epoch"] + self.seen.compute().sum()
        self.temperature += total / 1000


def at_rate(rate):
    class Decaying(Recommender):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), rate)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n)]

    return Decaying


def fit(
    uri,
    interrupt=lambda module: None,
    *,
    seed=0,
    loader=None,
    every=1,
    kind=Recommender,
    ckpt_path=None,
    callback=None,
    **options,
):
    """Returns a copy of the final state, and the number of batches that this fit trained on."""
    torch.manual_seed(seed)
    module = kind(interrupt)
    trainer = lightning.Trainer(
        **{"max_epochs": 3, "accelerator": "cpu", "logger": False, **options},
        callbacks=[DeltaCheckpoint(uri, every=every, **callback or {})] if uri else [],
        enable_checkpointing=bool(uri),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    train = StatefulDataLoader(EXAMPLES, 8, shuffle=True) if loader is None else loader()
    trainer.fit(module, train, torch.utils.data.DataLoader(EXAMPLES, 48), ckpt_path=ckpt_path)
    state = deep_copy({"model": module, **dict(enumerate(trainer.optimizers))})
    counts = module.epochs_ended, trainer.global_step, trainer.current_epoch
    return (state, counts), module.batches


def _own_share():
    sampler = torch.utils.data.DistributedSampler(EXAMPLES, 2, int(os.environ["LOCAL_RANK"]))
    return StatefulDataLoader(EXAMPLES, 8, sampler=sampler)


def _terminate_rank_zero(module):
    if module.global_rank == 0 and module.global_step == 4 and module.training:
        os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    # Each rank runs it all: an unbroken fit, one that SIGTERM ends, and its resumption.
    ddp = {"strategy": "ddp", "devices": 2, "max_epochs": 12, "every": 1000, "loader": _own_share}
    with pytest.raises(StateError, match="give it a DistributedSampler"):
        fit(sys.argv[1], **ddp | {"loader": None})
    unbroken = fit(None, **ddp)
    try:
        fit(sys.argv[1], _terminate_rank_zero, **ddp)
    except SystemExit as stop:
        termination.reset()  # As a new process would find it.
        resumed = fit(sys.argv[1], seed=1, **ddp)
        torch.save((stop.code, unbroken, resumed), f"{sys.argv[2]}-{os.environ['LOCAL_RANK']}")
