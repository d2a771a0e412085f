"""Saves, merges, rollbacks, restarts, tags, followers and readers, in any order, lose nothing."""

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
from deltadeck.store.catalog import labels
from deltadeck.store.catalog.catalog import Catalog, with_catalog
from deltadeck.verify.checkpoints import Verifier
from tests.exact import assert_same, deep_copy
from tests.programs import steps
from tests.train.models import Holder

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
        self.state = {"large": Holder(torch.rand(2200, 512)), "small": Holder(torch.rand(900, 5))}
        self.lineage, self.owed, self.kept, self.tags = {}, [], {}, {}
        self.followed = None
        """While a follower lives: the steps that it has yet to take."""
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
        self.followed = self.followed and [step for step in self.followed if step <= self.step]
        for number, share in enumerate(shares):
            for table in (holder.value for holder in self.state.values()):
                table[torch.rand(len(table)) < share] += 1
            self.step += 1
            self.ckpt.step()
            self.ckpt.save(keep=keep and number == 2)
            self.lineage[self.step] = deep_copy(self.state)
            self.owed = [*self.owed, self.step][-KEEP_LAST:]
            if self.followed is not None:
                self.followed.append(self.step)
        self.ckpt.wait()
        if keep and len(shares) == 3:
            self.kept[Catalog(self.store).head] = self.lineage[self.step]

    @precondition(lambda self: self.lineage)
    @rule(choice=st.integers(0, 99))
    def roll_back(self, choice):
        listed = steps(self.uri)
        self.step = self.ckpt.restore(listed[choice % len(listed)])
        assert_same(deep_copy(self.state), self.lineage[self.step])

    @rule(name=st.sampled_from(["large", "small"]), rows=st.sampled_from([700, 2048, 2050, 4300]))
    def resize(self, name, rows):
        old = self.state[name].value
        self.state[name].value = torch.cat([old, torch.rand(rows, old.shape[1])])[:rows].clone()
        self.save([0.01], keep=False)

    @precondition(lambda self: self.lineage)
    @rule(choice=st.integers(0, 99), name=st.sampled_from(["prod", "canary"]))
    def tag(self, choice, name):
        listed = steps(self.uri)
        step = listed[choice % len(listed)]
        labels.tag(self.store, name, step)
        self.tags[name] = self.lineage[step]

    @precondition(lambda self: self.lineage)
    @rule(choice=st.integers(0, 99), keep=st.booleans())
    def keep_or_release(self, choice, keep):
        listed = Catalog(self.store).lineage()
        checkpoint = listed[choice % len(listed)]
        labels.edit(self.store, checkpoint.step, keep=keep)
        self.kept[checkpoint.point] = self.lineage[checkpoint.step]
        if not keep:
            del self.kept[checkpoint.point]
            labels.untag(self.store, "canary")
            self.tags.pop("canary", None)

    @precondition(lambda self: self.lineage)
    @rule(choice=st.integers(0, 99), alive=st.sampled_from([True, True, False]))
    def follow(self, choice, alive):
        listed = Catalog(self.store).lineage()
        place, *later = listed[choice % len(listed) :]
        labels.follow(self.store, "evaluator", place.point, 600 * alive)
        self.followed = [checkpoint.step for checkpoint in later] if alive else None

    @rule(bound=BOUNDS, grace=st.sampled_from([0, 0, 600]), workers=st.sampled_from([1, 1, 2]))
    def merge(self, bound, grace, workers):
        options = run.Options(bound=bound, grace=grace, workers=workers, index=workers - 1)
        run.merge(self.store, options)

    def overtake(self, share):
        self.save([share], keep=False)
        self.merge(Bound(1.0), grace=0, workers=1)

    @rule(bound=BOUNDS, operation=st.integers(0, 70), share=st.sampled_from([0.2, 1]))
    def merge_is_overtaken(self, bound, operation, share):
        run.merge(
            Interrupted(self.store, operation, partial(self.overtake, share)),
            run.Options(bound=bound, grace=0),
        )

    @precondition(lambda self: self.lineage)
    @rule(operation=st.integers(0, 14), share=st.sampled_from([0.2, 1]))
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
        assert {*self.owed, *(self.followed or ())} <= set(listed)
        for step in listed:
            assert_same(deltadeck.load(self.uri, step), self.lineage[step])
        assert self.kept.keys() <= set(Catalog(self.store).points())
        for name, copy in self.tags.items():
            assert_same(deltadeck.load(self.uri, name), copy)


def test_no_order_of_events_loses_or_alters_a_retained_checkpoint(pod, folder_uri):
    steps_each = settings(max_examples=8, stateful_step_count=25)
    run_state_machine_as_test(lambda: Run(folder_uri), settings=steps_each)
