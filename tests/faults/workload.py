"""A training run whose every state can be worked out again, and the audit of a store against it.

Each life of a trainer has its own salt, so two lives never agree on a step: state that is stale,
or mixed from two timelines, cannot pass for the right one.
"""

import hashlib

import numpy as np
import torch

import deltadeck
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import with_catalog
from tests.exact import assert_same

SMALL, LARGE = 2_000, 400_000
"""Rows. The large state outgrows the smallest arena, so it is shipped over several steps."""
RETENTION = deltadeck.Retention(keep_last=3)


def new_state(rows=SMALL):
    return {
        "table": torch.from_numpy(np.arange(rows * 16, dtype=np.float32).reshape(rows, 16)),
        "sums": torch.from_numpy(np.zeros(rows)),
        "dense": torch.zeros(8, 8, dtype=torch.bfloat16),
        "mark": torch.zeros(2, dtype=torch.int64),
    }


def advance(state, salt):
    step = mark_of(state)[1] + 1
    rng, rows = np.random.default_rng([salt, step]), len(state["sums"])
    ids = rng.integers(rows, size=rows // 50)
    state["table"].numpy()[ids] += rng.random((len(ids), 16), np.float32)
    state["sums"].numpy()[ids] += salt
    state["dense"][step % 8] = salt + step
    state["mark"].numpy()[:] = salt, step


def mark_of(state):
    """The salt of the life that took the last step, and that step."""
    return tuple(state["mark"].tolist())


def checksum(state):
    parts = (tensor.view(torch.uint8).numpy().tobytes() for tensor in state.values())
    return hashlib.sha256(b"".join(parts)).hexdigest()


def listed_steps(uri):
    return [c.step for c in with_catalog(open_store(uri), lambda catalog: catalog.lineage())]


class History:
    """What each life started from, and which checkpoints were acknowledged."""

    def __init__(self, rows=SMALL, rank=0):
        self.rows, self.rank, self.acknowledged = rows, rank, []
        self._starts = {0: new_state(rows)}

    def state_at(self, salt, step):
        state = {name: tensor.clone() for name, tensor in self._starts[salt].items()}
        while mark_of(state)[1] < step:
            advance(state, salt)
        return state

    def states(self, last):
        """Every state that some life could have reached, up to step `last`."""
        for salt, start in self._starts.items():
            yield from (self.state_at(salt, step) for step in range(mark_of(start)[1], last + 1))

    def descends(self, mark, ancestor):
        while mark[0] not in (0, ancestor[0]):
            mark = mark_of(self._starts[mark[0]])
        return mark[0] == ancestor[0] and mark[1] >= ancestor[1]

    def resumed(self, salt, mark, found, rollback=False):
        """Life `salt` has restored the state of this mark, whose checksum is `found`."""
        self._starts[salt] = self.state_at(*mark)
        assert found == checksum(self._starts[salt]), f"the restore of {mark} is wrong"
        lost = [ack for ack in self.acknowledged if not self.descends(mark, ack[0])]
        assert rollback or not lost, f"resumed at {mark}, before {lost}"
        self.acknowledged = [ack for ack in self.acknowledged if ack not in lost]

    def check(self, state, step):
        assert mark_of(state)[1] == step
        assert_same(state, self.state_at(*mark_of(state)))

    def audit(self, uri):
        """Every listed step restores exactly, and all that retention must keep is listed."""
        steps, marks = listed_steps(uri), set()
        for step in steps:
            try:
                state = deltadeck.load(uri, step, rank=self.rank)
            except deltadeck.NoCheckpoint:
                assert step not in listed_steps(uri)  # A merge has dropped it meanwhile.
                continue
            self.check({name: state[name] for name in self._starts[0]}, step)
            marks.add(mark_of(state))
        newest = steps[-RETENTION.keep_last :]
        horizon = newest[0] if len(newest) == RETENTION.keep_last else 0
        for mark, keep in self.acknowledged:
            assert mark in marks or not (keep or mark[1] >= horizon), f"{mark} is lost: {steps}"


class Life:
    """One Checkpointer's time on a store. `history` is told what it resumes and acknowledges."""

    def __init__(self, uri, history, salt, step=None, **options):
        self.state, self.history, self.salt = new_state(history.rows), history, salt
        options = {"every": 2, "retention": RETENTION, **options}
        self.ckpt = deltadeck.Checkpointer(self.state, uri, **options)
        assert self.ckpt.restore(step) == mark_of(self.state)[1]
        history.resumed(salt, mark_of(self.state), checksum(self.state), step is not None)

    def train(self, steps):
        for _ in range(steps):
            advance(self.state, self.salt)
            self.ckpt.step()

    def secure(self, keep=False):
        self.ckpt.save(keep=keep)
        self.ckpt.wait()
        self.history.acknowledged.append((mark_of(self.state), keep))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.ckpt.__exit__(*error)
