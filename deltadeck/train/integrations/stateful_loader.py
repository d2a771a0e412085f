"""Makes torchdata's `StatefulDataLoader` go on exactly as the unbroken run did."""

from typing import Any

import torch


def resume_exactly(loader: Any, value: dict[str, Any]) -> None:
    """Correct the next iterator of a loader that has just been given this state."""

    # A new iterator draws a seed from the global generator. The unbroken run drew this one's
    # before the checkpoint, so drawing it again must not show.
    def resume() -> Any:
        del loader._get_iterator
        with torch.random.fork_rng(devices=[]):
            iterator = loader._get_iterator()
        # torchdata counts twice the batches that it skips in a dataset with no state.
        iterator._num_yielded = value.get("_num_yielded", iterator._num_yielded)
        return iterator

    loader._get_iterator = resume
