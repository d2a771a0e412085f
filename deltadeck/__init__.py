"""Exact delta checkpoints for recommendation models.

Names load on first use, so that `import deltadeck` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from deltadeck.errors import (
    ConfigError,
    Damaged,
    DeltaDeckError,
    NoCheckpoint,
    StagingError,
    StateError,
    StoreError,
    Superseded,
)
from deltadeck.train.integrations import dataloader as _dataloader

if TYPE_CHECKING:
    from deltadeck.runs.run import Run
    from deltadeck.serve.nn import ServedModel
    from deltadeck.serve.server import EmbeddingServer
    from deltadeck.store.format.policy import Retention
    from deltadeck.train.checkpointer import Checkpointer
    from deltadeck.train.restore.load import load
    from deltadeck.train.restore.warm_start import WarmStart

__all__ = [
    "Checkpointer",
    "ConfigError",
    "Damaged",
    "DeltaDeckError",
    "EmbeddingServer",
    "NoCheckpoint",
    "Retention",
    "Run",
    "ServedModel",
    "StagingError",
    "StateError",
    "StoreError",
    "Superseded",
    "WarmStart",
    "load",
]

_HOMES = {
    "Checkpointer": ("deltadeck.train.checkpointer", "train"),
    "EmbeddingServer": ("deltadeck.serve.server", "train,serve"),
    "Retention": ("deltadeck.store.format.policy", ""),
    "Run": ("deltadeck.runs.run", ""),
    "ServedModel": ("deltadeck.serve.nn", "train,serve"),
    "WarmStart": ("deltadeck.train.restore.warm_start", "train"),
    "load": ("deltadeck.train.restore.load", "train"),
}
"""Each lazy name's module, and the extras that it needs."""

_dataloader.protect_workers()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'deltadeck' has no attribute {name!r}")
    module, extras = _HOMES[name]
    try:
        return getattr(importlib.import_module(module), name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"deltadeck.{name} needs {error.name}: install deltadeck[{extras}]", name=error.name
        ) from error
