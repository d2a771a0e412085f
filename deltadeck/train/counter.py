"""Counts steps, also one that an optimizer took and no `step()` followed."""

import weakref
from collections.abc import Iterable

import torch


class StepCounter:
    def __init__(self) -> None:
        self._tensors: list[weakref.ref[torch.Tensor]] = []
        self.reset(0)

    def reset(self, steps: int) -> None:
        self.origin = self.steps = steps
        self.unsettled = False
        """True if an optimizer has stepped since the last count."""
        self._counted_early = False
        self._writes = self._count_writes()

    def watch(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take an in-place write to one of these tensors as a sign that a step is under way."""
        self._tensors = [weakref.ref(tensor) for tensor in tensors if not tensor.is_inference()]
        self._writes = self._count_writes()

    @property
    def between_steps(self) -> bool:
        return not self.unsettled and self._writes == self._count_writes()

    def step(self) -> int:
        self.steps += self.unsettled or not self._counted_early
        self.unsettled = self._counted_early = False
        self._writes = self._count_writes()
        return self.steps

    def settle(self) -> int:
        """The steps that the state has taken. A `step()` right after does not count one again."""
        if self.unsettled:
            self.steps += 1
            self.unsettled, self._counted_early = False, True
        self._writes = self._count_writes()
        return self.steps

    def note(self, *_: object, **__: object) -> None:
        """The hook that an optimizer calls after its step."""
        self.unsettled = True

    def _count_writes(self) -> int:
        return sum([tensor._version for ref in self._tensors if (tensor := ref()) is not None])
