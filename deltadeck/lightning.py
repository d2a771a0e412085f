"""A callback that checkpoints Lightning's `Trainer.fit`, and resumes it bit for bit."""

import sys
from contextlib import ExitStack
from typing import Any

from deltadeck.errors import ConfigError

try:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import Checkpoint
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
except ModuleNotFoundError as error:
    raise ImportError(
        "deltadeck.lightning needs Lightning: install deltadeck[lightning]"
    ) from error

from deltadeck.store.backends.uri import Uri
from deltadeck.train.checkpointer import Checkpointer
from deltadeck.train.integrations.lightning.fit_loop import FitLoopHooks
from deltadeck.train.integrations.lightning.trainer_state import TrainerState


class DeltaCheckpoint(Checkpoint):
    """Resumes `Trainer.fit` from the store's newest checkpoint, and checkpoints it from there on.

    A step is a step of the optimizer. Arguments not named here go to `deltadeck.Checkpointer`.

    Args:
        monitor: A logged metric, saved with a checkpoint after each validation. By default the one
            that `retention` ranks by.
        options: As for `Checkpointer.restore`.
    """

    def __init__(
        self,
        uri: Uri | None = None,
        *,
        monitor: str | None = None,
        options: str | None = None,
        **arguments: Any,
    ) -> None:
        if not isinstance(monitor, str | None):
            raise ConfigError(f"monitor is {monitor!r}; give the name of a logged metric")
        self._uri, self._options, self._arguments = uri, options, arguments
        self._monitor = monitor or getattr(arguments.get("retention"), "by", None)
        self._cleanup = ExitStack()
        self.checkpointer: Checkpointer
        """From the start of a fit on."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        strategy = trainer.strategy
        if isinstance(strategy, DeepSpeedStrategy) or not isinstance(
            strategy, SingleDeviceStrategy | DDPStrategy
        ):
            raise ConfigError(
                f"{type(strategy).__name__} keeps the state in its own way; use one device or DDP"
            )
        own = TrainerState(trainer, self._options)
        optimizers = {f"optimizer{n or ''}": o for n, o in enumerate(trainer.optimizers)}
        state = {"model": pl_module, **optimizers, "trainer": own}
        self.checkpointer = Checkpointer(state, self._uri, **self._arguments)
        self._cleanup.enter_context(self.checkpointer)
        self.checkpointer.restore(options=self._options)
        own.hand_over()
        FitLoopHooks(trainer, own, self.checkpointer, self._monitor, self._cleanup)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._cleanup.__exit__(*sys.exc_info())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._cleanup.close()  # The loop never ran if the store held a finished fit.
