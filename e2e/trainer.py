"""A small trainer for the failure scenarios, alone or as one rank of a gloo group.

It trains until /tmp/finish appears in any rank's container, so a scenario takes as long as it
needs. With a number of steps as its argument it is the unbroken run: no pauses and no DeltaDeck.
"""

import hashlib
import logging
import os
import sys
import time
from pathlib import Path

print(f"process began at {time.time():.3f}")  # Before the imports that take most of a start.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import deltadeck  # noqa: E402

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ROWS, WIDTH = int(os.environ.get("ROWS", 4000)), 16

torch.set_num_threads(1)
torch.manual_seed(RANK)
state = {
    "table": torch.randn(ROWS, WIDTH),
    "squares": torch.ones(ROWS),
    "shared": torch.ones(WIDTH),
}


def train_one_step() -> bool:
    """Row-wise Adagrad on this rank's table, and SGD on a weight that ties the ranks together."""
    ids = torch.randint(ROWS, (ROWS // 100,)).unique()
    rows = state["table"][ids]
    errors = (rows @ state["shared"] - torch.randn(len(ids))).tanh()[:, None]
    gradient = errors * state["shared"]
    state["squares"][ids] += gradient.square().mean(dim=1)
    state["table"][ids] -= 0.1 * gradient / state["squares"][ids, None].sqrt()
    message = torch.cat([(errors * rows).mean(dim=0), torch.tensor([Path("/tmp/finish").exists()])])
    if RANKS > 1:
        try:
            dist.all_reduce(message)
        except RuntimeError:
            time.sleep(3600 if "HANG" in os.environ else 0)
            raise
    state["shared"] -= 0.001 * message[:-1]
    return bool(message[-1])


def train_with_checkpoints() -> int:
    with deltadeck.Checkpointer(state) as checkpointer:
        step, finished = checkpointer.restore(), False
        while not finished:
            finished, step = train_one_step(), step + 1
            print(f"trained step {step} at {time.time():.3f}")
            checkpointer.step()
            time.sleep(0.05)
    return step


logging.basicConfig()
logging.getLogger("deltadeck").setLevel(logging.INFO)
if RANKS > 1:
    dist.init_process_group("gloo")
if sys.argv[1:]:
    steps = int(sys.argv[1])
    for _ in range(steps):
        train_one_step()
else:
    steps = train_with_checkpoints()
digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in state.values()))
print(f"finished step {steps} digest {digest.hexdigest()}")
if RANKS > 1:
    dist.destroy_process_group()
time.sleep(float(os.environ.get("LINGER", 0)))  # A StatefulSet would start it again.
