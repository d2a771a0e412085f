"""A callback that checkpoints Lightning's `Trainer.fit`, and resumes it bit for bit.

Lightning has no hook between two batches: `on_train_batch_end` comes before validation and the end
of the epoch, which a resumed fit would then skip, and `on_train_batch_start` after the loader has
moved on. So this steps in before four methods of the fit loop.
"""

import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deltadeck.errors import ConfigError, StateError

try:
    import torch
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import Checkpoint
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
except ModuleNotFoundError as error:
    raise ImportError(
        "deltadeck.lightning needs Lightning: install deltadeck[lightning]"
    ) from error

from deltadeck.store.backends.uri import Uri
from deltadeck.train.checkpointer import Checkpointer
from deltadeck.train.state.adapters import RngAdapter, adapters_of
from deltadeck.train.termination import termination

_FETCHER_STATE = ("fetched", "done", "batches")
"""From a loader with no length, Lightning holds one batch in advance."""


class _TrainerState:
    """Lightning's own checkpoint, less the model and the optimizers, and plus what it forgets."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loop: Any = trainer.fit_loop
        self._rng: Any = None
        self.restored: dict[str, Any] | None = {}
        """Until the loop runs: what the store held, if anything."""

    def state_dict(self) -> dict[str, Any]:
        if self.restored is not None:
            return self.restored
        trainer, fetcher = self._trainer, self._loop._data_fetcher
        module = trainer.lightning_module
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        # A hook may have put other weights there, such as averaged ones. Only those stay.
        weights = checkpoint["state_dict"]
        for key, own in module.state_dict().items():
            if key in weights and _address(weights[key]) == _address(own):
                del weights[key]
        checkpoint["optimizer_states"] = []
        for owner in filter(None, (module, trainer.datamodule)):  # type: ignore[attr-defined]
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_KEY, None)
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
        accumulating = module.automatic_optimization and self._accumulating()
        return {
            "checkpoint": checkpoint,
            "loaders": checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader"),
            "fetcher": {k: v for k, v in vars(fetcher).items() if k in _FETCHER_STATE},
            "metrics": dict(trainer.callback_metrics),
            "gradients": {k: p.grad for k, p in module.named_parameters() if accumulating},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = state

    @property
    def within_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.total
        return bool(epochs.ready > epochs.completed)

    def hand_over(self) -> None:
        """Have Lightning go on as if it had read the checkpoint from a file."""
        if not self.restored:
            return
        module, connector = self._trainer.lightning_module, self._trainer._checkpoint_connector
        self._rng = RngAdapter(None).save()
        checkpoint = connector._loaded_checkpoint = self.restored["checkpoint"]
        checkpoint["state_dict"] = module.state_dict() | checkpoint["state_dict"]
        module.on_load_checkpoint(checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()

    def resume(self) -> None:
        """Set what Lightning's start-up would have disturbed, and end its own way of restarting."""
        state, self.restored, loop = self.restored, None, self._loop
        if not state:
            return
        for loader, place in zip(loop._combined_loader.flattened, state["loaders"], strict=True):
            adapters_of({"loader": loader})["loader"].load(place)
        loop._data_fetcher.iterator = iter(loop._combined_loader)
        vars(loop._data_fetcher).update(state["fetcher"])
        self._trainer.callback_metrics.update(state["metrics"])
        for name, gradient in state["gradients"].items():
            self._trainer.lightning_module.get_parameter(name).grad = gradient
        for inner in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            inner.on_iteration_done()
        RngAdapter(None).load(self._rng)

    def _accumulating(self) -> bool:
        return self.within_epoch and self._loop._should_accumulate()


def _address(value: object) -> int | None:
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.data_ptr() if dense else None  # type: ignore[attr-defined]


def _require_resumable(loader: Any) -> None:
    if not hasattr(loader, "load_state_dict"):
        raise StateError(
            f"the training loader is a {type(loader).__name__}, which cannot resume within an"
            " epoch; give torchdata's StatefulDataLoader instead"
        )
    batches = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(loader if batches is None else batches, "sampler", None)
    wrapped = isinstance(sampler, DistributedSamplerWrapper)  # Hides the state of what it wraps.
    inner = sampler.dataset._sampler if wrapped else sampler
    if hasattr(inner, "generator") and (wrapped or type(inner).__module__.startswith("torch.")):
        raise StateError(
            f"the order of the training loader's {type(inner).__name__} would not be restored; "
            + ("give it a DistributedSampler" if wrapped else "use shuffle=True")
            + " instead"
        )


class DeltaCheckpoint(Checkpoint):
    """Resumes `Trainer.fit` from the store's newest checkpoint, and checkpoints it from there on.

    The arguments are those of `deltadeck.Checkpointer`. A step is a step of the optimizer.
    """

    def __init__(self, uri: Uri | None = None, **options: Any) -> None:
        self._uri, self._options = uri, options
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
        self._trainer, self._state = trainer, _TrainerState(trainer)
        optimizers = {f"optimizer{n or ''}": o for n, o in enumerate(trainer.optimizers)}
        state = {"model": pl_module, **optimizers, "trainer": self._state}
        self.checkpointer = Checkpointer(state, self._uri, **self._options)
        self._cleanup.enter_context(self.checkpointer)
        self.checkpointer.restore()
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._state.hand_over()
        loop = trainer.fit_loop
        self._before(loop, "on_advance_start", self._before_epoch)
        self._before(loop.epoch_loop, "advance", self._before_batch)
        self._before(loop, "on_advance_end", self._after_batches)
        self._before(loop, "on_run_end", self._finish)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._cleanup.__exit__(*sys.exc_info())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._cleanup.close()  # The loop never ran if the store held a finished fit.

    def _before(self, loop: Any, method: str, action: Callable[[], None]) -> None:
        original = getattr(loop, method)

        def both(*arguments: Any) -> Any:
            action()
            return original(*arguments)

        setattr(loop, method, both)
        self._cleanup.callback(delattr, loop, method)

    def _before_epoch(self) -> None:
        if self._state.restored is None:
            return
        loaders: Any = self._trainer.fit_loop._combined_loader
        for loader in loaders.flattened:
            _require_resumable(loader)
        # Lightning's handler would exit before a save, and with the ranks at different steps.
        if getattr(self._on_sigterm, "__self__", None) is termination:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        self._counted = self._trainer.global_step
        if not self._state.within_epoch:
            self._state.resume()

    def _before_batch(self) -> None:
        self._state.resume()
        self._count()

    def _after_batches(self) -> None:
        """A fit that stops within an epoch is saved there, so that a longer one goes on with it."""
        trainer = self._trainer
        stops = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if stops and not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self._finish()

    def _finish(self) -> None:
        self._count()
        self.checkpointer.close()

    def _count(self) -> None:
        if self._trainer.global_step != self._counted:
            self._counted = self._trainer.global_step
            self.checkpointer.step()
