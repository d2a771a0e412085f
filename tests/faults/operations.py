"""Drills that fail before and after every store operation of a piece of work."""

import itertools
import re
import threading
from collections import Counter
from contextlib import closing, suppress

from deltadeck import StoreError
from deltadeck.merge import collection, run
from deltadeck.store.backends.probe import probe
from deltadeck.store.catalog import labels, timeline
from deltadeck.store.catalog.catalog import Catalog
from tests.faults import proxy as faults
from tests.faults.crashes import EAGER, Trainer
from tests.faults.litter import litter
from tests.faults.processes import Pod
from tests.faults.workload import History

MOMENTS = ("before", "after")


class Dying:
    """A real store, as a process sees it that dies before or after its operation `number`."""

    def __init__(self, store, number, moment):
        self.died_at = None
        self._store, self._number, self._moment = store, number, moment
        self._count = itertools.count()

    def delete(self, keys):
        for key in sorted(keys):
            self._call("delete", [key])

    def __getattr__(self, name):
        member = getattr(self._store, name)
        return (lambda *arguments: self._call(name, *arguments)) if callable(member) else member

    def _call(self, name, *arguments):
        number = next(self._count)
        if number < self._number or (number == self._number and self._moment == "after"):
            result = getattr(self._store, name)(*arguments)
        if number >= self._number:
            self.died_at = self.died_at or name
            raise StoreError("the process has died")
        return result


WORK = {
    "probe": probe,
    "claim": lambda store: timeline.claim(store, Catalog(store).head, ranks=1),
    "merge": lambda store: run.merge(store, run.Options(bound=EAGER.bound, grace=3600)),
    "collection": lambda store: collection.collect(store, grace=0),
    "tag": lambda store: labels.tag(store, "prod", 4),
    "keep": lambda store: labels.edit(store, None, keep=True, metrics={"auc": 0.5}),
    "follower": lambda store: labels.follow(store, "evaluator", None, 3600),
}


def operation_drill(sample, root, work, stride=1):
    """After each death the store is whole, and a merge then leaves it whole and with no litter."""
    deaths = Counter()
    for number in itertools.count(0, stride):
        for moment in MOMENTS:
            store = sample.copy_to(f"{root}/{work}-{number}-{moment}")
            dying = Dying(store, number, moment)
            with suppress(StoreError):
                WORK[work](dying)
            if not dying.died_at:
                return deaths
            deaths[f"failure {moment} {dying.died_at}() of a {work}"] += 1
            sample.history.audit(store.uri)
            run.merge(store, EAGER)
            sample.history.audit(store.uri)
            assert not litter(store)
    raise AssertionError


def commit_drill(uri, proxy):
    """SIGKILL of the sidecar before and after each kind of request that a checkpoint causes."""
    history, struck = History(), set()
    with closing(Pod(uri, proxy.environment)) as pod:
        trainer = Trainer(uri, history, pod.environment, every=10**9)
        try:
            trainer.order(1)
            trainer.finish()
            while _kill_at_a_new_request(struck, pod, proxy, trainer):
                pass
        finally:
            trainer.kill()
    history.audit(uri)
    return Counter(f"SIGKILL of sidecar {moment} a request of a commit" for *_, moment in struck)


def _kill_at_a_new_request(struck, pod, proxy, trainer):
    """False if one whole checkpoint made no request that is not yet in `struck`.

    Requests are told apart by name and not by number, since the watcher's come in between.
    """
    seen, lock, before = Counter(), threading.Lock(), len(struck)

    def fault(exchange):
        kind = exchange.command, re.sub(r"[0-9a-f]{6,}|\?.*", "", exchange.path)
        with lock:
            seen[kind] = min(seen[kind] + 1, 2)
            new = [(kind, seen[kind], m) for m in MOMENTS if (kind, seen[kind], m) not in struck]
            if new and len(struck) == before and proxy.fault is fault:
                struck.add(new[0])
                if new[0][-1] == "after":
                    exchange.forward()
                pod.sidecar.kill()
                pod.start()
                exchange.reset()
                return
        faults.healthy(exchange)

    proxy.fault = fault
    trainer.order(1, keep=True)
    trainer.finish()
    with lock:
        proxy.fault = faults.healthy
    return len(struck) > before
