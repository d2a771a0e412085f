"""Data loaders that have a state."""

from typing import Any

from deltadeck.train.integrations.stateful_loader import resume_exactly
from deltadeck.train.state.adapters.base import Adapter


class LoaderAdapter(Adapter):
    """torchdata's `StatefulDataLoader`."""

    def peek(self) -> Any:
        return None  # Its `state_dict` would start an iterator, before the user's `set_epoch`.

    def transparent(self) -> bool:
        return True  # It only keeps the value, for its next iterator.

    def load(self, value: Any) -> None:
        self.target.load_state_dict(value)
        resume_exactly(self.target, value)
