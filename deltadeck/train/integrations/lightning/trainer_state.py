"""The state of a Lightning `Trainer`, as one member of a Checkpointer's state."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from deltadeck.train.integrations.lightning import running_metrics
from deltadeck.train.state.adapters import RngAdapter, adapters_of
from deltadeck.train.state.options import rebase

_FETCHER_STATE = ("fetched", "done", "batches")
"""From a loader with no length, Lightning holds one batch in advance."""


class TrainerState:
    """Lightning's own checkpoint, less the model and the optimizers, and plus what it forgets."""

    def __init__(self, trainer: Trainer, options: str | None) -> None:
        self._trainer, self._options = trainer, options
        self._loop: Any = trainer.fit_loop
        self._rng: Any = None
        self.restored: dict[str, Any] | None = {}
        """Until the loop runs: what the store held, if anything."""
        self.validation_due = False
        """True from the end of a batch until the validation that follows it has run."""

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
        # Under manual optimization, only the program knows which gradients it will still use.
        accumulating = not module.automatic_optimization or self._accumulating()
        return {
            "checkpoint": checkpoint,
            "loaders": checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader"),
            "fetcher": {k: v for k, v in vars(fetcher).items() if k in _FETCHER_STATE},
            "metrics": dict(trainer.callback_metrics),
            "gradients": {k: p.grad for k, p in module.named_parameters() if accumulating},
            "running_metrics": running_metrics.save(trainer),
            "validation_due": self.validation_due,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored, self.validation_due = state, state.get("validation_due", False)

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
        if "running_metrics" in state:
            running_metrics.load(self._trainer, state["running_metrics"])
        for name, gradient in state["gradients"].items():
            self._trainer.lightning_module.get_parameter(name).grad = gradient
        if self._options == "program":
            for config in self._trainer.lr_scheduler_configs:
                rebase(config.scheduler)
        for inner in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            inner.on_iteration_done()
        RngAdapter(None).load(self._rng)

    def _accumulating(self) -> bool:
        return self.within_epoch and self._loop._should_accumulate()


def _address(value: object) -> int | None:
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return value.data_ptr() if dense else None  # type: ignore[attr-defined]
