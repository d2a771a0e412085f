"""Saves, merges, collection, rollbacks, restarts and readers, in any order, lose nothing."""

import shutil
import threading
from functools import partial

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import deltadeck
from deltadeck.merge import run
from deltadeck.merge.planner import Bound
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.verify.checkpoints import Verifier
from tests.exact import assert_same, deep_copy
from tests.programs import steps

KEEP_LAST = 3
BOUNDS = st.sampled_from([Bound(1.0), Bound(1.2), Bound(9.0, layers=1), Bound(9.0)])


class Interrupted:
    """The real store, on which something else happens just before the nth operation."""

    def __init__(self, store, nth, event):
        self._store, self._left, self._event, self._lock = store, nth, event, threading.Lock()

    def __getattr__(self, name):
        value = getattr(self._store, name)
        if callable(value):
            with self._lock:
                self._left -= 1
                if self._left == -1:
                    self._event()
        return value


class Run(RuleBasedStateMachine):
    def __init__(self, uri):
        super().__init__()
        shutil.rmtree(uri, ignore_errors=True)
        torch.manual_seed(0)
        self.uri, self.store = uri, open_store(uri)
        self.state = {"large": torch.rand(2200, 512), "small": torch.rand(900, 5)}
        self.lineage, self.owed, self.kept = {}, [], {}
        self.ckpt = None
        self.restart()

    def teardown(self):
        self.ckpt.close()

    @rule()
    def restart(self):
        if self.ckpt:
            self.ckpt.close()
        policy = deltadeck.Retention(keep_last=KEEP_LAST, keep_for="0s")
        self.ckpt = deltadeck.Checkpointer(self.state, every="1h", retention=policy)
        self.step = self.ckpt.restore()
        assert self.step == max(self.lineage, default=0)

    @rule(
        shares=st.lists(st.sampled_from([0, 0.01, 0.2, 1]), min_size=1, max_size=3),
        keep=st.booleans(),
    )
    def save(self, shares, keep):
        self.lineage = {step: copy for step, copy in self.lineage.items() if step <= self.step}
        self.owed = [step for step in self.owed if step <= self.step]
        for number, share in enumerate(shares):
            for table in self.state.values():
                table[torch.rand(len(table)) < share] += 1
            self.step += 1
            self.ckpt.step()
            self.ckpt.save(keep=keep and number == 2)
            self.lineage[self.step] = deep_copy(self.state)
            self.owed = [*self.owed, self.step][-KEEP_LAST:]
        self.ckpt.wait()
        if keep and len(shares) == 3:
            self.kept[Catalog(self.store).head] = self.lineage[self.step]

    @precondition(lambda self: self.lineage)
    @rule(choice=st.integers(0, 99))
    def roll_back(self, choice):
        listed = steps(self.uri)
        self.step = self.ckpt.restore(listed[choice % len(listed)])
        assert_same(deep_copy(self.state), self.lineage[self.step])

    @rule(bound=BOUNDS, grace=st.sampled_from([0, 0, 600]), workers=st.sampled_from([1, 1, 2]))
    def merge(self, bound, grace, workers):
        options = run.Options(bound=bound, grace=grace, workers=workers, index=workers - 1)
        run.merge(self.store, options)

    def overtake(self, share):
        self.save([share], keep=False)
        self.merge(Bound(1.0), grace=0, workers=1)

    @rule(bound=BOUNDS, operation=st.integers(0, 25), share=st.sampled_from([0.2, 1]))
    def merge_is_overtaken(self, bound, operation, share):
        run.merge(
            Interrupted(self.store, operation, partial(self.overtake, share)),
            run.Options(bound=bound, grace=0),
        )

    @precondition(lambda self: self.lineage)
    @rule(operation=st.integers(0, 8), share=st.sampled_from([0.2, 1]))
    def reader_is_overtaken(self, operation, share):
        def read(catalog):
            Verifier(catalog).verify(catalog.head)
            return catalog.find().step

        head = max(self.lineage)
        found = with_catalog(
            Interrupted(self.store, operation, partial(self.overtake, share)), read
        )
        assert found in (head, max(self.lineage))

    @invariant()
    def what_retention_owes_is_listed_and_exact(self):
        listed = steps(self.uri)
        assert set(self.owed) <= set(listed)
        for step in listed:
            assert_same(deltadeck.load(self.uri, step), self.lineage[step])
        assert self.kept.keys() <= set(Catalog(self.store).points())


def test_no_order_of_events_loses_or_alters_a_retained_checkpoint(pod, folder_uri):
    steps_each = settings(max_examples=8, stateful_step_count=25)
    run_state_machine_as_test(lambda: Run(folder_uri), settings=steps_each)
