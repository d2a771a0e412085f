"""How ranks agree: on a private gloo group, so that training's own collectives never see it.

Every exchange runs an action on the ranks, and raises the first failing rank's error on all of
them. No exchange sends a rank more than its own answer, so the traffic is linear in ranks.
"""

import ctypes
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from deltadeck.errors import DeltaDeckError, StateError
from deltadeck.log import log
from deltadeck.train.distributed.rendezvous import rendezvous

_VOTE_SECONDS = 0.25
_MAX_GAP = 32
_QUIET_SECONDS = 30.0
"""How long a rank waits for the others before it says so."""
_NUMBERS = 8
"""How many whole numbers a round can reduce."""
_ALIKE = "every rank must call restore(), step(), save(), evaluating() and close() alike"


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


class OutOfStep(StateError):
    """The ranks have made different calls, so no later exchange can be trusted."""


class LostTouch(DeltaDeckError):
    """Another rank has gone."""


class _Kind(IntEnum):
    VOTE = 0
    MAXIMUM = 1
    LEAD = 2
    DECIDE = 3
    ASSIGN = 4
    MEET = 5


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
            # Dropping a group waits for its rounds, which after an error may never end. This
            # reference keeps it alive until `close`, even through the interpreter's shutdown.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
            # Gloo connects two ranks when they first talk, and notices only a connected one die.
            self.decide(lambda: None, len)

    def each[Value](self, action: Callable[[], Value]) -> Value:
        """Run `action` on every rank. Returns this rank's own result, once all have succeeded."""
        return self._run(_Kind.MAXIMUM, action, lambda _: ())[0]

    def maximum(self, action: Callable[[], Sequence[int]]) -> list[int]:
        """The largest over all ranks of each of up to eight int64s. Negate one for its least."""
        own, largest = self._run(_Kind.MAXIMUM, action, list)
        return largest[: len(own)]

    def any(self, action: Callable[[], object]) -> bool:
        """True if `action` gives a true result on some rank."""
        return bool(self.maximum(lambda: [bool(action())])[0])

    def lead[Value](self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0, and return its result on all."""
        if self._group is None:
            return action()
        data, (size, *_) = self._run(
            _Kind.LEAD, lambda: b"" if self.rank else pickle.dumps(action()), _length
        )
        value: Value = pickle.loads(self._broadcast(data, size))
        return value

    def decide[Value, Answer](
        self, action: Callable[[], Value], combine: Callable[[list[Value]], Answer]
    ) -> Answer:
        """Run `action` on every rank and `combine` on rank 0. All get that one answer."""
        views = self._collect(_Kind.DECIDE, action)
        return self.lead(lambda: combine(views))

    def assign[Value, Answer](
        self, action: Callable[[], Value], combine: Callable[[list[Value]], Sequence[Answer]]
    ) -> Answer:
        """As `decide`, but `combine` makes an answer for each rank, which only that rank gets."""
        views = self._collect(_Kind.ASSIGN, action)
        if self._group is None:
            return combine(views)[0]
        answers, (size, *_) = self._run(
            _Kind.ASSIGN,
            lambda: [] if self.rank else [pickle.dumps(answer) for answer in combine(views)],
            lambda answers: [max(map(len, answers), default=0)],
        )
        own, messages = _message(b"", size), [_message(answer, size) for answer in answers]
        self._complete(self._group.scatter, own, messages, 0)
        answer: Answer = pickle.loads(own.numpy().data)
        return answer

    def meet(self, timeout: float | None = None) -> None:
        """Wait for every rank to be closing. Raises if one trains on, is gone, or is late."""
        if self._group is not None:
            round_ = self._open(_Kind.MEET, [])
            if timeout is not None:
                self._talk(round_.work.wait, timedelta(seconds=max(timeout, 0.001)))
            self._result(round_)

    def verdict(self, ballot: Callable[[], Ballot]) -> Ballot | None:
        """Call at every step. At the steps agreed on, returns the result of the last vote.

        That vote was cast some steps ago, so its result is there unless a rank lags that far.
        """
        if self._group is None:
            return ballot()
        self._wait -= 1
        if self._wait > 0 or self._vote is None:
            return None
        (least_gap, *numbers), _ = self._result(self._vote)
        self._gap, self._vote = -least_gap, None
        return Ballot(*numbers[: len(Ballot._fields)])

    def cast(self, ballot: Callable[[], Ballot]) -> bool:
        """Call at the end of every step. True if the next verdict will be of this step or later."""
        if self._group is None or self._vote is not None:
            return self._group is None
        now = time.monotonic()
        steps = _VOTE_SECONDS * self._gap / max(now - self._cast_time, 1e-9)
        gap = max(min(int(steps), 2 * self._gap, _MAX_GAP), 1)
        self._vote = self._open(_Kind.VOTE, [-gap, *ballot()])
        self._wait, self._cast_time = self._gap, now
        return True

    def close(self) -> None:
        """Call only once, when every rank is done with the group."""
        if self._group is not None:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._group))

    def _run[Value](
        self, kind: _Kind, action: Callable[[], Value], numbers: Callable[[Value], Sequence[int]]
    ) -> tuple[Value, list[int]]:
        """The action's result here, and the largest of its `numbers` over all ranks."""
        if self._group is None:
            value = action()
            return value, list(map(int, numbers(value)))
        error = None
        try:
            value = action()
        except Exception as failure:
            error = failure
        if self._vote:
            self._result(self._vote)
        round_ = self._open(kind, [] if error else numbers(value), failed=error is not None)
        largest, failed_rank = self._result(round_)
        if failed_rank is not None:
            raise self._share(error if failed_rank == self.rank else None)
        return value, largest

    def _share(self, error: Exception | None) -> Exception:
        """The one rank that gives an error gets it back, and the others get a copy of it."""
        told = error
        if error and not isinstance(error, DeltaDeckError):
            told = DeltaDeckError(f"rank {self.rank} failed: {error!r}")
        copy = self.decide(lambda: told, lambda errors: next(e for e in errors if e))
        return error or copy

    def _collect[Value](self, kind: _Kind, action: Callable[[], Value]) -> list[Value]:
        """Every rank's result on rank 0, and nothing on the others."""
        if self._group is None:
            return [action()]
        data, (size, *_) = self._run(kind, lambda: pickle.dumps(action()), _length)
        messages = [] if self.rank else [_message(b"", size) for _ in range(self.count)]
        self._complete(self._group.gather, messages, _message(data, size), 0)
        return [pickle.loads(message.numpy().data) for message in messages]

    def _broadcast(self, data: bytes, size: int) -> memoryview:
        message = _message(data, size)
        self._complete(self._group.broadcast, message, 0)
        return message.numpy().data

    def _open(self, kind: _Kind, numbers: Sequence[int], failed: bool = False) -> _Round:
        padding = [0] * (_NUMBERS - len(numbers))
        head = kind, -kind, self.count - self.rank if failed else 0
        fields = torch.tensor([*head, *numbers, *padding], dtype=torch.int64, device="cpu")
        return _Round(self._talk(self._group.allreduce, fields, dist.ReduceOp.MAX), fields)

    def _result(self, round_: _Round) -> tuple[list[int], int | None]:
        """The largest of each number, and the first rank that failed."""
        timeout = self._quiet
        while not round_.work.is_completed():
            with suppress(RuntimeError):  # A failure is raised again below.
                round_.work.wait(timedelta(seconds=timeout))
            if not round_.work.is_completed():
                log.warning("rank %d is still waiting for the others; %s", self.rank, _ALIKE)
                timeout *= 2
        self._talk(round_.work.wait)
        kind, least_kind, failed, *numbers = round_.fields.tolist()
        if kind != -least_kind:
            raise OutOfStep(f"some ranks train on while others save, restore or close; {_ALIKE}")
        return numbers, self.count - failed if failed else None

    def _complete(self, collective: Callable[..., Any], *arguments: Any) -> None:
        self._talk(self._talk(collective, *arguments).wait)

    def _talk[Value](self, call: Callable[..., Value], *arguments: Any) -> Value:
        try:
            return call(*arguments)
        except DeltaDeckError:
            raise
        except (RuntimeError, ValueError) as error:
            raise LostTouch(f"rank {self.rank} has lost touch with the others: {error}") from error


def _length(data: bytes) -> list[int]:
    return [len(data)]


def _message(data: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
