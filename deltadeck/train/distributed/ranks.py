"""How ranks agree: on a private gloo group, so that training's own collectives never see it."""

import pickle
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from deltadeck.errors import DeltaDeckError, StateError
from deltadeck.log import log
from deltadeck.train.distributed.rendezvous import rendezvous

Value = TypeVar("Value")

_VOTE_SECONDS = 0.25
_MAX_GAP = 32
_QUIET_SECONDS = 30.0
"""How long a rank waits for the others before it says so."""
_ALIKE = "every rank must call restore(), step(), save() and close() alike"
_open_groups: set[Any] = set()
"""Kept alive: dropping a group waits for its votes, which after an error may never end."""


class Ballot(NamedTuple):
    """A rank's view at one step. The verdict is the largest of each field over all ranks."""

    stopping: int
    busy: int
    """Its pre-copy has not caught up."""
    # Only rank 0 fills in the rest: clocks and directives differ from pod to pod.
    due: int = 0
    every_steps: int = 0
    suspend: int = 0
    requests: int = 0


class _Round(NamedTuple):
    """An all-reduce that is under way.

    Votes and exchanges open with one of the same shape. So ranks that are out of step find that
    out, where gloo would abort the process.
    """

    work: Any
    fields: torch.Tensor


def launched() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    def __init__(self, alone: bool = False, timeout: float = _QUIET_SECONDS) -> None:
        self.place = (dist.get_rank(), dist.get_world_size()) if launched() else (0, 1)
        """This process's rank and the number of ranks, even if it works alone."""
        self.rank, self.count = (0, 1) if alone else self.place
        self._quiet = min(timeout / 2, _QUIET_SECONDS)
        self._group: Any = None
        self._vote: _Round | None = None
        self._wait, self._gap, self._cast_time = 0, 1, time.monotonic()
        if self.count > 1:
            self._group = self._talk(rendezvous, self.rank, self.count, self._quiet, timeout)
            _open_groups.add(self._group)

    def gather(self, action: Callable[[], Value]) -> list[Value]:
        """Run `action` on every rank, and return all results. One rank's error is raised on all."""
        if self._group is None:
            return [action()]
        own, message = self._attempt(action)
        messages = [torch.empty_like(message) for _ in range(self.count)]
        self._talk(self._talk(self._group.allgather, [messages], [message]).wait)
        outcomes = [own if r == self.rank else _unpack(m) for r, m in enumerate(messages)]
        return [_unwrap(outcome) for outcome in outcomes]

    def lead(self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0, and return its result, or raise its error, on all."""
        if self._group is None:
            return action()
        own, message = self._attempt(action if self.rank == 0 else lambda: None)
        self._talk(self._talk(self._group.broadcast, message, 0).wait)
        value: Value = _unwrap(_unpack(message) if self.rank else own)
        return value

    def verdict(self, ballot: Callable[[], Ballot]) -> Ballot | None:
        """Call at every step. At the steps agreed on, returns the result of the last vote.

        That vote was cast some steps ago, so its result is there unless a rank lags that far.
        """
        if self._group is None:
            return ballot()
        self._wait -= 1
        if self._wait > 0 or self._vote is None:
            return None
        verdict, self._gap, _ = self._result(self._vote)
        self._vote = None
        return verdict

    def cast(self, ballot: Callable[[], Ballot]) -> bool:
        """Call at the end of every step. True if the next verdict will be of this step or later."""
        if self._group is None or self._vote is not None:
            return self._group is None
        now = time.monotonic()
        steps = _VOTE_SECONDS * self._gap / max(now - self._cast_time, 1e-9)
        self._vote = self._open(ballot(), max(min(int(steps), 2 * self._gap, _MAX_GAP), 1), 0)
        self._wait, self._cast_time = self._gap, now
        return True

    def close(self) -> None:
        """Call only once every rank is done with the group."""
        _open_groups.discard(self._group)

    def _attempt(self, action: Callable[[], Any]) -> tuple[Any, torch.Tensor]:
        """The outcome of an action, and that as a message, as long as the longest rank's."""
        own: tuple[Any, Exception | None]
        told: tuple[Any, DeltaDeckError | None]
        try:
            own = told = action(), None
        except DeltaDeckError as error:
            own = told = None, error
        except Exception as error:
            own, told = (None, error), (None, DeltaDeckError(f"rank {self.rank} failed: {error!r}"))
        data = pickle.dumps(told)
        if self._vote:
            self._result(self._vote)
        _, _, size = self._result(self._open(Ballot(0, 0), 0, len(data)))
        return own, torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)

    def _open(self, ballot: Ballot, gap: int, size: int) -> _Round:
        """A vote proposes the `gap` to the next one, and an exchange has a message's `size`."""
        fields = torch.tensor([*ballot, gap, -gap, size], dtype=torch.int64, device="cpu")
        return _Round(self._talk(self._group.allreduce, fields, dist.ReduceOp.MAX), fields)

    def _result(self, round_: _Round) -> tuple[Ballot, int, int]:
        """The verdict, the least gap and the largest size."""
        timeout = self._quiet
        while not round_.work.is_completed():
            with suppress(RuntimeError):  # A failure is raised again below.
                round_.work.wait(timedelta(seconds=timeout))
            if not round_.work.is_completed():
                log.warning("rank %d is still waiting for the others; %s", self.rank, _ALIKE)
                timeout *= 2
        self._talk(round_.work.wait)
        *verdict, voting, gap, size = round_.fields.tolist()
        if voting and size:
            raise StateError(f"some ranks train on while others save, restore or close; {_ALIKE}")
        return Ballot(*verdict), -gap, size

    def _talk(self, call: Callable[..., Value], *args: Any, **kwargs: Any) -> Value:
        try:
            return call(*args, **kwargs)
        except DeltaDeckError:
            raise
        except (RuntimeError, ValueError) as error:
            raise DeltaDeckError(
                f"rank {self.rank} has lost touch with the others: {error}"
            ) from error


def _unpack(message: torch.Tensor) -> Any:
    return pickle.loads(message.numpy().data)


def _unwrap(outcome: Any) -> Any:
    value, error = outcome
    if error:
        raise error
    return value
