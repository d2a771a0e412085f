"""The drill of endings: two ranks, each with a loader's worker and a concurrent writer."""

import contextlib
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import deltadeck
from deltadeck import settings
from deltadeck.merge import run
from deltadeck.store.backends.uri import open_store
from tests.faults.crashes import EAGER
from tests.faults.processes import Pod, Process, is_gone
from tests.faults.workload import (
    RETENTION,
    History,
    advance,
    checksum,
    listed_steps,
    mark_of,
    new_state,
)
from tests.programs import eventually

RANKS = 2
SAVING = {
    "SIGTERM to one rank": 143,
    "SIGTERM to each group": 143,
    "SIGTERM to every process": 143,
    "SIGTERM in an evaluation": 143,
    "a stopping pod": 143,
    "sys.exit(0)": 0,
    "close()": 0,
}
"""The endings that must store the last step, and their exit codes."""
TELLING = {"no close()": 0, "sys.exit(3)": 3}
"""Those that must say which step is stored."""
ENDINGS = (*SAVING, *TELLING, "SIGKILL of one rank")


def _write_all_along(table):
    """As a Hogwild worker does. NumPy lets go of the GIL, so this runs during captures."""
    rows = table.numpy()
    while True:
        rows += 1
        time.sleep(0.0005)


def _rank(pipe, uri, folder, rank, salt, ending, count):
    os.setsid()
    os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    multiprocessing.current_process().daemon = False
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    try:
        _train(pipe, uri, salt, ending, count)
    except (RuntimeError, deltadeck.DeltaDeckError):
        if ending != "SIGKILL of one rank":
            raise


def _train(pipe, uri, salt, ending, count):
    own, hogwild = new_state(), torch.zeros(4000, 16)
    loader = StatefulDataLoader(range(100_000), num_workers=1, multiprocessing_context="fork")
    state = {**own, "hogwild": hogwild, "loader": loader}
    ckpt = deltadeck.Checkpointer(state, uri, every=3, retention=RETENTION)
    with contextlib.nullcontext() if ending == "no close()" else ckpt:
        assert ckpt.restore() == mark_of(own)[1] and torch.equal(hogwild, hogwild.round())
        pipe.send(("resumed", (salt, mark_of(own), checksum(own))))
        batches = iter(loader)
        threading.Thread(target=_write_all_along, args=(hogwild,), daemon=True).start()
        for taken, batch in enumerate(batches, 1):
            assert batch.item() == mark_of(own)[1]
            dist.all_reduce(torch.zeros(1))
            advance(own, salt)
            pipe.send(("stepped", mark_of(own)))
            ckpt.step()
            if taken % 7 == 0:
                ckpt.save(keep=taken == 14)
                ckpt.wait()
                dist.barrier()
                pipe.send(("acknowledged", (mark_of(own), taken == 14)))
            if taken == count:
                if ending.startswith("sys.exit"):
                    sys.exit((SAVING | TELLING)[ending])
                if ending.endswith("close()"):
                    return
                with ckpt.evaluating() if "evaluation" in ending else contextlib.nullcontext():
                    pipe.send(("ready", None))
                    while "evaluation" in ending:
                        time.sleep(1)
            time.sleep(0.01)


class _Life:
    """The ranks of one run of the program, and what each has reported."""

    def __init__(self, uri, histories, folder, environment, salt, ending, count):
        self.histories, self.marks = histories, [None] * RANKS
        self.ranks = [
            Process(_rank, uri, folder, r, salt + r, ending, count, environment=environment)
            for r in range(RANKS)
        ]

    def listen(self):
        """Until each rank is ready to be ended from outside, or has ended."""
        for rank, (process, history) in enumerate(zip(self.ranks, self.histories, strict=True)):
            while (message := process.receive()) and message[0] != "ready":
                kind, content = message
                if kind == "resumed":
                    history.resumed(*content)
                elif kind == "stepped":
                    self.marks[rank] = content
                elif kind == "acknowledged":
                    history.acknowledged.append(content)

    def family(self):
        leaders = [psutil.Process(process.pid) for process in self.ranks]
        return [*leaders, *(child for one in leaders for child in one.children(recursive=True))]


def _end(life, ending, pod, rng):
    """End a life from outside. Returns its processes."""
    family = life.family()
    time.sleep(rng.uniform(0, 0.1))
    if ending == "SIGKILL of one rank":
        rng.choice(life.ranks).kill()
    elif ending == "a stopping pod":
        (pod.folder / "stopping").touch()
    elif ending == "SIGTERM to one rank":
        rng.choice(family[:RANKS]).terminate()
    elif ending == "SIGTERM to every process":
        for process in rng.sample(family, len(family)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
    else:
        for process in life.ranks:
            os.killpg(process.pid, signal.SIGTERM)
    return family


def _live(uri, histories, pod, salt, ending, rng):
    environment = (pod.environment if pod else {settings.ARENA: "16Mi"}) | {
        "GLOO_SOCKET_IFNAME": "lo"
    }
    with tempfile.TemporaryDirectory() as folder:
        life = _Life(uri, histories, folder, environment, salt, ending, rng.randint(4, 16))
        family = []
        try:
            life.listen()
            if ending.startswith(("SIG", "a stopping")):
                family = _end(life, ending, pod, rng)
                life.listen()
            codes = [process.exit_code() for process in life.ranks]
        finally:
            for process in life.ranks:
                process.kill()
        logs = [Path(folder, f"{rank}.log").read_text() for rank in range(RANKS)]
    eventually(lambda: all(map(is_gone, family)))
    if ending not in SAVING | TELLING:
        return
    assert codes == [(SAVING | TELLING)[ending]] * RANKS, (ending, codes, logs)
    stored = listed_steps(uri)[-1]
    for history, mark, log in zip(histories, life.marks, logs, strict=True):
        told = re.findall(r"step (\d+) is stored", log)
        assert told == ([] if stored == mark[1] else [str(stored)]), (ending, log)
        assert stored == mark[1] or ending in TELLING, (ending, log)
        history.acknowledged.append(((mark[0], stored), False))


def endings_drill(uri, seed, lives, in_pod):
    """Each life resumes where the one before ended, and ends in the next way."""
    rng, ended = random.Random(seed), Counter()
    histories = [History(rank=rank) for rank in range(RANKS)]
    endings = [ending for ending in ENDINGS if in_pod or "pod" not in ending]
    rng.shuffle(endings)
    for number, ending in zip(range(lives), itertools.cycle(endings)):
        with (
            contextlib.closing(Pod(uri, arena="32Mi"))
            if in_pod
            else contextlib.nullcontext() as pod
        ):
            _live(uri, histories, pod, 1 + number * RANKS, ending, rng)
            if pod:
                assert pod.sidecar.terminate() == 0
        ended[f"end of two ranks by {ending}"] += 1
        if rng.random() < 0.3:
            run.merge(open_store(uri), EAGER)
    for history in histories:
        history.audit(uri)
    return ended
