"""Which layers of a shard to fold, so that merges write little and restores stay bounded.

Every fold costs bytes and buys checkpoints: those that fit before the bound is passed again. The
planner takes the fold with the fewest bytes for each checkpoint bought. To count them it plays
forward the cheap folds that could follow on top, sized by the overlap measured in this shard.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from deltadeck.errors import ConfigError
from deltadeck.merge.due import DEFAULT_BOUND
from deltadeck.units import format_size

_Floats = npt.NDArray[np.float64]

_LOOK_AHEAD = 64
"""The most folds to play forward, which bounds the time that a plan takes."""


@dataclass(frozen=True)
class Layer:
    """One delta layer of a table's shard."""

    size: int
    """Bytes stored, ids included."""
    checkpoints: int
    """How many checkpoints it spans: 1 until it is folded."""
    union: int
    """Measured bytes of one delta that folds this layer and all newer ones."""


@dataclass(frozen=True)
class Stack:
    """What a restore of one shard reads."""

    base: int
    """Bytes of the dense base, which is the shard's size."""
    rebase: int
    """Bytes that folding every layer into the base writes. Untouched blocks stay."""
    layers: tuple[Layer, ...]
    """Oldest first."""


@dataclass(frozen=True)
class Bound:
    """The most that a restore may read."""

    reads: float = DEFAULT_BOUND
    """In model sizes, the base included."""
    layers: int = 64
    """Delta layers, which bounds the number of objects."""

    def __post_init__(self) -> None:
        if not self.reads >= 1:
            raise ConfigError(f"the bound on reads is {self.reads}; a restore reads 1 or more")
        if self.layers < 0:
            raise ConfigError(f"the bound on layers is {self.layers}; give 0 or more")


@dataclass(frozen=True)
class Fold:
    """`layers[first:]` become one layer or, with `into_base`, all layers go into the base."""

    first: int
    into_base: bool
    writes: int
    """Expected bytes."""
    reason: str
    """One sentence for people, with the figures."""


def over_bound(base: int, sizes: Sequence[int], bound: Bound) -> bool:
    """Whether a base under layers of these sizes needs a fold now."""
    return len(sizes) > bound.layers or base + sum(sizes) > bound.reads * base


def plan_merge(stack: Stack, bound: Bound) -> Fold | None:
    """The fold that brings a shard back within the bound, or None if it is within it."""
    if not over_bound(stack.base, [layer.size for layer in stack.layers], bound):
        return None

    # Choice 0 is a new base, and choice n folds layers[n - 1:].
    writes = np.array([stack.rebase, *(layer.union for layer in stack.layers)], np.float64)
    below = np.cumsum([0, *(layer.size for layer in stack.layers[:-1])])
    reads = stack.base + np.append(0, below + writes[1:])
    slots = bound.layers - np.arange(len(writes), dtype=np.float64)
    rates = _rates(stack.layers, writes, bound.reads * stack.base - reads, slots)

    choice = int(rates.argmin())
    reason = _explain(stack, bound, choice, rates)
    return Fold(max(choice - 1, 0), choice == 0, int(writes[choice]), reason)


def _rates(layers: Sequence[Layer], writes: _Floats, room: _Floats, slots: _Floats) -> _Floats:
    """Bytes written for each checkpoint bought, for folds that leave this room and these slots.

    After a fold, new deltas pile up until they pass the bound, become one layer, pile up again,
    and so on. The rate is the best over every point at which to stop. It is infinite for a fold
    that does not reach the bound.
    """
    least = min(layer.checkpoints for layer in layers)
    delta = max(np.mean([layer.size for layer in layers if layer.checkpoints == least]) / least, 1)
    spans, unions = _growth(layers)

    rates = np.full(len(writes), np.inf)
    bought = np.zeros(len(writes))
    for _ in range(_LOOK_AHEAD):
        fits = (room >= 0) & (slots >= 0)
        if not fits.any():
            break
        # Deltas vary in size, so the room is not rounded: the last one passes it by half.
        run = np.minimum(room / delta + 0.5, slots + 1).clip(min=1)
        bought += run
        np.minimum(rates, writes / bought, out=rates, where=fits)
        folded = np.exp(np.interp(np.log(run), spans, unions))
        writes, room, slots = writes + folded, room - folded, slots - 1
    return rates


def _growth(layers: Sequence[Layer]) -> tuple[_Floats, _Floats]:
    """The logarithms of how many checkpoints a layer spans, ascending, and of its bytes.

    Beyond what was measured, the curve goes on as the power law of its last doubling.
    """
    spans = np.log(np.cumsum([layer.checkpoints for layer in reversed(layers)]))
    unions = np.log([max(layer.union, 1) for layer in reversed(layers)])
    doubling = np.log(2)
    slope = (unions[-1] - np.interp(spans[-1] - doubling, spans, unions)) / doubling
    far = 32 * doubling
    return np.append(spans, spans[-1] + far), np.append(unions, unions[-1] + far * min(slope, 1))


def _explain(stack: Stack, bound: Bound, choice: int, rates: _Floats) -> str:
    count = len(stack.layers)
    if count > bound.layers:
        cause = f"A restore reads {count} layers, over the bound of {bound.layers}"
    else:
        reads = format_size(stack.base + sum(layer.size for layer in stack.layers))
        cause = f"A restore reads {reads}, over {bound.reads:g} times the base"

    rate = f"{format_size(rates[choice])} for each checkpoint that it makes room for"
    if choice:
        action = f"folding the newest {count - choice + 1} layers"
        writes = stack.layers[choice - 1].union
        rival = f"against {format_size(rates[0])} for a new base"
    else:
        action, writes, best = "a new base", stack.rebase, rates[1:].min()
        rival = (
            f"against {format_size(best)} for the best fold of layers"
            if np.isfinite(best)
            else "and no fold of layers is small enough"
        )
    return f"{cause}; {action} writes {format_size(writes)}, which is {rate}, {rival}."
