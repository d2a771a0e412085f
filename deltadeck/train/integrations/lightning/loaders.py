"""Refuses a training loader whose order would not come back after a restore."""

from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

from deltadeck.errors import StateError


def require_resumable(loader: Any) -> None:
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
