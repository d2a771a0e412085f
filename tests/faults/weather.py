"""Drills in which the store misbehaves under a running trainer."""

import random
import time
from collections import Counter
from contextlib import closing

import psutil

from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from tests.faults import proxy as faults
from tests.faults.crashes import EAGER, Trainer
from tests.faults.processes import Pod, Process
from tests.faults.workload import LARGE, History, Life, listed_steps, mark_of
from tests.programs import eventually

_GROWTH_BYTES = 96 << 20
"""Each of the sidecar's four uploads may hold a copy of its part."""


def weather_drill(uri, proxy, seed, count):
    """Faults strike requests at random while a run trains, merges, restarts and is audited."""
    rng, struck, history, last = random.Random(seed), Counter(), History(), {}

    def fault(exchange):
        # Never twice running for one object: a reader gives up after a few tries, as it should.
        name = rng.choice(sorted(faults.PASSING)) if rng.random() < 0.12 else None
        if last.pop(exchange.path, None) or struck.total() >= count or not name:
            faults.paged(exchange)
            return
        last[exchange.path] = name
        struck[name] += 1
        faults.PASSING[name](exchange)

    proxy.fault = fault
    with closing(Pod(uri)) as pod:
        while struck.total() < count:
            trainer = Trainer(uri, history, pod.environment)
            try:
                for keep in (True, False):
                    trainer.order(3, keep)
                    trainer.finish()
                trainer.order(3)
                run.merge(open_store(uri), EAGER)
                trainer.finish()
            finally:
                trainer.kill()
        history.audit(uri)
    return struck


def _train_through(pipe, uri, sidecar, seconds):
    history = History(LARGE)
    watched = psutil.Process(), psutil.Process(sidecar)

    def ask(kind):
        pipe.send((kind, None))
        pipe.recv()

    with Life(uri, history, salt=1) as life:
        life.train(1)
        life.secure(keep=True)
        before = [process.memory_info().rss for process in watched]
        ask("cut the store off")
        end, pause = time.monotonic() + seconds, seconds / 150
        for _ in range(150):  # They write several times what the arena holds.
            life.train(1)
            time.sleep(max(min(pause, end - time.monotonic()), 0))
        ask("see the status")
        time.sleep(max(end - time.monotonic(), 0))
        for process, size in zip(watched, before, strict=True):
            assert process.memory_info().rss - size < _GROWTH_BYTES, process
        ask("bring the store back")
        outage_step = mark_of(life.state)[1]

        def resumed():
            life.train(1)
            time.sleep(0.1)
            return listed_steps(uri)[-1] > outage_step

        eventually(resumed, seconds=120)
        life.secure()
    run.merge(open_store(uri), EAGER)
    history.audit(uri)


def outage_drill(uri, settings, seconds, fault=faults.down):
    """The store is down for this long. Nobody calls `save`, and checkpoints must resume."""
    with closing(faults.Proxy(settings)) as proxy, closing(Pod(uri, proxy.environment)) as pod:
        environment = pod.environment | settings  # Only the sidecar goes through the proxy.
        trainer = Process(_train_through, uri, pod.sidecar.pid, seconds, environment=environment)
        try:
            trainer.receive()
            proxy.fault = fault
            trainer.pipe.send(None)
            assert trainer.pipe.poll(seconds + 200)
            trainer.receive()
            error = eventually(lambda: pod.status()["lanes"][0]["error"])
            assert f"cannot write {uri}/" in error
            trainer.pipe.send(None)
            trainer.receive()
            proxy.fault = faults.healthy
            trainer.pipe.send(None)
            trainer.result()
        finally:
            trainer.kill()
        assert pod.status()["lanes"][0]["error"] is None
    return Counter({f"store {fault.__name__} for {seconds} s": 1})
