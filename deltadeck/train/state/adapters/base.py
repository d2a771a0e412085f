"""What the trainer asks of each member of a state, answered for any object with a state dict."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from deltadeck.store.format.nodes import Path
from deltadeck.train.state.pieces import is_sharded
from deltadeck.train.state.snapshot import Snapshot

_IN_PLACE_BYTES = 16 << 20


class IdMap(NamedTuple):
    """This rank's part of a table whose rows are given out to raw ids."""

    table: str
    """The key of the table's vectors in its model's state dict."""
    prefix: str
    """What the keys of the map's own tensors start with."""
    first_row: int
    rows: int
    """How many rows this rank has. The last is for ids that have none."""
    owns: Callable[[torch.Tensor], torch.Tensor]
    """Flags those of some ids that are sent to this rank."""


class Adapter:
    """Any object with `state_dict` and `load_state_dict`."""

    remedy = "resize it"
    """What to do about a tensor of another shape than the checkpoint's."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def save(self) -> Any:
        return self.target.state_dict()

    def peek(self) -> Any:
        """The state, to restore into and to check afterwards. None if asking would disturb it."""
        return self.save()

    def load(self, value: Any) -> None:
        self.target.load_state_dict(value)

    def fixed(self) -> set[Path]:
        """The paths of tensors that the checkpoint must hold, in their present shape and dtype."""
        return set()

    def in_place(self, tensor: torch.Tensor) -> bool:
        """Whether to read straight into this tensor of its state, and then hand it back."""
        # An unknown `load_state_dict` may not expect its own memory, so only where size demands.
        return tensor.size().numel() * tensor.dtype.itemsize >= _IN_PLACE_BYTES

    def transparent(self) -> bool:
        """Whether `load` is known to run none of the user's code, and to change no values."""
        kind = type(self.target)
        return kind.__module__ == torch.optim.lr_scheduler.__name__ or kind is torch.amp.GradScaler

    def kind(self) -> str:
        """What sort of object this is. State that another sort saved does not fit it."""
        return type(self.target).__name__

    def model_for(self, path: Path) -> torch.Tensor | None:
        """A tensor with the device and sharding for state that does not exist yet."""
        return None

    def size(self) -> int:
        """Bytes of state on this rank, as far as that is known without asking for it."""
        return 0

    def collective(self) -> bool:
        """Whether the ranks hold it together, so that none can restore it alone."""
        tensors = Snapshot({"state": self.peek()}).tensors.values()
        return any(is_sharded(tensor) for tensor, _ in tensors)

    def rigid(self, path: Path) -> bool:
        """Whether this tensor has a meaning only in the shards that it was saved in."""
        return False

    def id_maps(self) -> list[IdMap]:
        return []

    def regroup(self, of_ranks: Callable[[], list[Any]]) -> Any:
        """If this state follows ids, make this rank's from that of all the ranks that saved it."""
        return None

    def watch(self, on_step: Callable[..., None], hooks: ExitStack) -> None:
        """Install the hooks that training needs. They call `on_step` at each optimizer step."""

    def amend(self, values: dict[str, Any]) -> None:
        """Correct the values that the state's members have just saved."""


def local_bytes(tensor: Any) -> int:
    """The bytes that this rank holds of a tensor."""
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    if hasattr(tensor, "local_shards"):
        return sum(local_bytes(shard.tensor) for shard in tensor.local_shards())
    local = getattr(tensor, "_local_tensor", tensor)
    return int(local.numel() * local.dtype.itemsize)
