"""Real gloo ranks, forked from a process that has imported TorchRec once."""

import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_SECONDS = 240


class Outcome(NamedTuple):
    code: int
    value: Any
    """What the rank returned or raised."""
    log: str


def launch(program, count, arguments, environment):
    import deltadeck.train.checkpointer
    import deltadeck.train.restore.load  # noqa: F401

    os.environ.clear()
    os.environ.update(environment)
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_run, args=(program, arguments, rank, count, folder))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + _SECONDS
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        return [_outcome(process, folder / str(rank)) for rank, process in enumerate(ranks)]


def _outcome(process, path):
    value = pickle.loads(path.read_bytes()) if path.exists() else None
    return Outcome(process.exitcode, value, path.with_suffix(".log").read_text())


def _run(program, arguments, rank, count, folder):
    path = folder / str(rank)
    os.dup2(os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    os.environ.update(RANK=str(rank), LOCAL_WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    logging.root.handlers.clear()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=count)
    try:
        value = program(*arguments)
    except BaseException as error:
        path.write_bytes(pickle.dumps(error))
        traceback.print_exception(error, limit=-4)
        sys.exit(error.code if isinstance(error, SystemExit) else 1)
    path.write_bytes(pickle.dumps(value))
    dist.barrier()
