"""The running sums of an epoch's training metrics, which Lightning's own checkpoint leaves out.

Without them, a scheduler or an early stop that watches one could decide otherwise after a resume.
"""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

_CONNECTOR_STATE = ("_first_loop_iter", "_current_fx")
"""By these `self.log` tells that an epoch has just begun, and clears its sums."""


def save(trainer: Trainer) -> dict[str, Any]:
    modules = dict(trainer.lightning_module.named_modules())
    for module in modules.values():
        if isinstance(module, MetricCollection):  # Members may lag behind the one that is updated.
            module.values(copy_state=False)
    results = trainer.fit_loop.epoch_loop._results
    return {
        "connector": {name: getattr(trainer._logger_connector, name) for name in _CONNECTOR_STATE},
        "objects": {name: _sums(m) for name, m in modules.items() if isinstance(m, Metric)},
        "logged": {
            key: _describe(logged)
            for key, logged in results.items()
            if logged.meta.on_epoch and not logged.has_reset and logged.meta.sync.group is None
        },
    }


def load(trainer: Trainer, state: dict[str, Any]) -> None:
    module = trainer.lightning_module
    state = apply_to_collection(state, torch.Tensor, lambda tensor: tensor.to(module.device))
    vars(trainer._logger_connector).update(state["connector"])
    metrics = {name: m for name, m in module.named_modules() if isinstance(m, Metric)}
    for name in state["objects"].keys() & metrics.keys():
        vars(metrics[name]).update(state["objects"][name])
    for key, entry in state["logged"].items():
        meta = result._Metadata(**entry["meta"])
        meta.sync = result._Sync(fn=trainer.strategy.reduce, **entry["sync"])
        is_tensor = meta.metric_attribute is None
        if is_tensor or meta.metric_attribute in metrics:
            logged = result._ResultMetric(meta, is_tensor)
            vars(logged).update(entry["sums"])
            if meta.metric_attribute:
                logged.value = metrics[meta.metric_attribute]
            trainer.fit_loop.epoch_loop._results[key] = logged


def _describe(logged: Any) -> dict[str, Any]:
    meta = logged.meta
    fields = {name: value for name, value in vars(meta).items() if name != "_sync"}
    return {
        "meta": fields | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "sums": _sums(logged),
    }


def _sums(metric: Metric) -> dict[str, Any]:
    sums: dict[str, Any] = {"_update_count": metric._update_count}
    for name, reduction in metric._reductions.items():
        value = getattr(metric, name)
        # As one tensor it is a table that grows, and not a new table at every batch.
        joined = value and reduction is dim_zero_cat if isinstance(value, list) else False
        sums[name] = [dim_zero_cat(value)] if joined else value
    return sums
