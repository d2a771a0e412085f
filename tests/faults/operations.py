"""Drills that fail before and after every store operation of a piece of work."""

import itertools
import threading
from collections import Counter
from contextlib import closing, suppress

from deltadeck import StoreError
from deltadeck.merge import collection, run
from deltadeck.store.catalog import timeline
from deltadeck.store.catalog.catalog import Catalog
from tests.faults import proxy as faults
from tests.faults.crashes import EAGER, Trainer
from tests.faults.processes import PATIENCE, Pod
from tests.faults.workload import History

MOMENTS = ("before", "after")


class Dying:
    """A real store, as a process sees it that dies before or after its operation `number`."""

    def __init__(self, store, number, moment):
        self.uri, self.readers, self.died = store.uri, store.readers, False
        self._store, self._number, self._moment = store, number, moment
        self._count = itertools.count()

    def delete(self, keys):
        for key in sorted(keys):
            self._call("delete", [key])

    def __getattr__(self, name):
        return lambda *arguments: self._call(name, *arguments)

    def _call(self, name, *arguments):
        number = next(self._count)
        if number < self._number or (number == self._number and self._moment == "after"):
            result = getattr(self._store, name)(*arguments)
        if number >= self._number:
            self.died = True
            raise StoreError("the process has died")
        return result


WORK = {
    "claim": lambda store: timeline.claim(store, Catalog(store).head, ranks=1),
    "merge": lambda store: run.merge(store, run.Options(bound=EAGER.bound, grace=3600)),
    "collection": lambda store: collection.collect(store, grace=0),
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
            if not dying.died:
                return deaths
            deaths[f"failure {moment} an operation of a {work}"] += 1
            sample.history.audit(store.uri)
            run.merge(store, EAGER)
            sample.history.audit(store.uri)
            assert not litter(store)
    raise AssertionError


def litter(store):
    """Data objects that neither a listed checkpoint nor a newer timeline needs."""
    catalog = Catalog(store)
    listed = [(c, catalog.manifest(c.point)) for c in catalog.everything()]
    needed = collection.roots(catalog, catalog.ledger.frontier, listed)
    return store.list("objects") - needed


def commit_drill(uri, proxy):
    """SIGKILL of the sidecar before and after each request that a checkpoint makes."""
    history, deaths = History(), Counter()
    with closing(Pod(uri, proxy.environment)) as pod:
        trainer = Trainer(uri, history, pod.environment, every=10**9)
        try:
            trainer.order(1)
            trainer.finish()
            for number in itertools.count():
                for moment in MOMENTS:
                    if not _kill_at(number, moment, pod, proxy, trainer):
                        history.audit(uri)
                        return deaths
                    deaths[f"SIGKILL of sidecar {moment} an operation of a commit"] += 1
        finally:
            trainer.kill()
    raise AssertionError


def _kill_at(number, moment, pod, proxy, trainer):
    count, killed = itertools.count(), threading.Event()

    def fault(exchange):
        # The sidecar's watcher lists and gets whole records. All else belongs to the checkpoint.
        watching = exchange.command == "GET" and "Range" not in exchange.headers
        if watching or next(count) != number:
            faults.healthy(exchange)
            return
        if moment == "after":
            exchange.forward()
        pod.sidecar.kill()
        pod.start()
        killed.set()
        exchange.reset()

    proxy.fault = fault
    trainer.order(1, keep=True)
    trainer.finish()
    proxy.fault = faults.healthy
    return next(count) > number and killed.wait(PATIENCE)
