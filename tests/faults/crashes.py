"""The crash drill: SIGKILL at random moments, while trainer, sidecar and merge share a store."""

import itertools
import logging
import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from deltadeck import settings
from deltadeck.log import log
from deltadeck.merge import run
from deltadeck.merge.planner import Bound
from deltadeck.staging import protocol
from deltadeck.store.backends.uri import open_store
from tests.faults.processes import Pod, Process, is_gone
from tests.faults.workload import SMALL, History, Life, mark_of
from tests.programs import eventually, sidecars

VICTIMS = ("trainer", "sidecar", "merge", "trainer and sidecar", "starting trainer")
EAGER = run.Options(bound=Bound(reads=1.05), grace=0)
"""Folds at almost every checkpoint, and deletes with no grace for readers."""


class _Reporter:
    """Stands in for the history, which is in the parent."""

    def __init__(self, pipe, rows):
        self._pipe, self.rows, self.acknowledged = pipe, rows, []

    def resumed(self, *facts):
        self._pipe.send(("resumed", facts))


def _train(pipe, uri, rows, salt, every):
    log.setLevel(logging.ERROR)
    with Life(uri, _Reporter(pipe, rows), salt, every=every) as life:
        while order := pipe.recv():
            steps, keep = order
            life.train(steps)
            life.secure(keep)
            pipe.send(("acknowledged", (mark_of(life.state), keep)))


def _merge(pipe, uri):
    store = open_store(uri)
    while True:
        run.merge(store, EAGER)
        pipe.send(("merged", None))


class Trainer:
    """A trainer in a process of its own, which trains when it is told to."""

    _salts = itertools.count(1)

    def __init__(self, uri, history, environment, every=2):
        self._history, self._owed = history, 0
        arguments = uri, history.rows, next(self._salts), every
        self.process = Process(_train, *arguments, environment=environment)

    def order(self, steps, keep=False):
        """Have it take some steps, save and wait."""
        self.process.pipe.send((steps, keep))
        self._owed += 1

    def finish(self):
        """Wait until every order is acknowledged."""
        while self._owed:
            assert self._hear(), "the trainer has died"

    def kill(self):
        family = self.process.kill()
        while self._hear():
            pass
        return family

    def _hear(self):
        message = self.process.receive()
        if message and message[0] == "resumed":
            self._history.resumed(*message[1])
        elif message:
            self._history.acknowledged.append(message[1])
            self._owed -= 1
        return message


class Drill:
    def __init__(self, uri, seed, in_pod, rows=SMALL):
        self.uri, self.history, self.kills = uri, History(rows), Counter()
        self._rng, self._orphans = random.Random(seed), []
        self._pod = Pod(uri) if in_pod else None
        self._environment = self._pod.environment if self._pod else {settings.ARENA: "16Mi"}
        self._seconds = {}
        self._start()

    def strike(self, victim):
        self._timed("work", self._work)
        merge = Process(_merge, self.uri) if victim == "merge" else None
        try:
            if merge:
                self._order()
                merge.receive()  # One merge ends beside the trainer. A later one is killed.
            self._order()
            self._order()
            self._pause("work", 2)
        finally:
            if merge:
                merge.kill()
        while merge and merge.receive():  # It must not have failed by itself.
            pass
        if "sidecar" in victim:
            self._kill_sidecar()
        if "trainer" in victim:
            self._orphans += self._trainer.kill()
            if victim == "starting trainer":
                self.kills["SIGKILL of trainer"] += 1
                self._trainer = Trainer(self.uri, self.history, self._environment)
                self._order()
                self._pause("start", 1)
                self._orphans += self._trainer.kill()
            self._start()
        self._trainer.finish()
        self.kills[f"SIGKILL of {victim}"] += 1

    def close(self):
        self._orphans += self._trainer.kill()
        if self._pod:
            self._pod.close()

    def assert_nothing_is_left(self):
        eventually(lambda: all(map(is_gone, self._orphans)))
        eventually(lambda: protocol.local_prefix(self.uri) not in _socket_table())
        assert not list(Path("/dev/shm").glob("*deltadeck*"))

    def _start(self):
        self._trainer = Trainer(self.uri, self.history, self._environment)
        self._timed("start", self._work)

    def _order(self):
        self._trainer.order(self._rng.randint(1, 5), keep=self._rng.random() < 0.1)

    def _work(self):
        self._order()
        self._trainer.finish()

    def _timed(self, name, action):
        started = time.monotonic()
        action()
        self._seconds[name] = time.monotonic() - started

    def _pause(self, name, times):
        """Until a random moment of what is under way, however fast this machine is."""
        time.sleep(self._rng.uniform(0, times * self._seconds[name]))

    def _kill_sidecar(self):
        if self._pod:
            self._pod.sidecar.kill()
            self._pod.start()
            return
        (sidecar,) = sidecars(self._trainer.process.pid)
        sidecar.suspend()
        with suppress(psutil.NoSuchProcess):
            self._orphans += [sidecar, *sidecar.children()]
        sidecar.kill()


def _socket_table():
    return Path("/proc/net/unix").read_text(errors="replace")


def crash_drill(uri, seed, kills, in_pod, rows=SMALL):
    """Returns how many processes of each kind were killed."""
    drill = Drill(uri, seed, in_pod, rows)
    victims = list(itertools.islice(itertools.cycle(VICTIMS), kills))
    random.Random(seed).shuffle(victims)
    try:
        for victim in victims:
            drill.strike(victim)
    finally:
        drill.close()
    drill.assert_nothing_is_left()
    drill.history.audit(uri)
    run.merge(open_store(uri), EAGER)
    drill.history.audit(uri)
    return drill.kills
