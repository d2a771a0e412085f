"""The rows of one table that may have changed since the last checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch

AUDITS = 2


class LookupMarks:
    def __init__(self, flags: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
        self.flags, self._tensors = flags, tensors
        self.rows: Any = flags.numpy() if flags.is_cpu else flags
        """The flags as the engine of their device takes them."""
        self.fallback_reason: str | None = None
        """Why the marks cannot be trusted. Once there is a reason, the table is scanned."""
        self.audits = AUDITS
        """How many more checkpoints that find it changed are checked against a scan."""

    def tensors(self) -> Sequence[torch.Tensor]:
        """The weight, and then the optimizer state that has its rows."""
        return self._tensors

    def frozen(self) -> bool:
        return False

    def still_pending(self) -> bool:
        """True if the marks must outlast this checkpoint, as their rows are yet to be written."""
        return False

    def mark_pending(self) -> None:
        """After the marks were cleared, mark the rows whose gradients are still adding up."""
