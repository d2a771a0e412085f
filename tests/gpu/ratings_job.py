"""Trains a recommender on a GPU, simulated unless there is a real one, and prints its digests.

Usage: ratings_job.py RATINGS_FILE URI STEPS [STEP_TO_DIE_AT]. With "-" as the URI it makes no
checkpoints.
"""

import hashlib
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import torch

import deltadeck
from deltadeck.demo.model import BATCH_SIZE, build
from deltadeck.demo.reader import read_ratings

EVERY = 5


def train(file, uri, steps, dies_at=None):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    ratings = read_ratings(Path(file))
    model = build(ratings)[0].to(device)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.2)
    columns = ratings.users, ratings.items, ratings.scores

    def train_step():
        batch = torch.randint(len(ratings), (BATCH_SIZE,)).numpy()
        users, items, scores = (torch.from_numpy(column[batch]).to(device) for column in columns)
        optimizer.zero_grad()
        predicted = (model.users(users) * model.items(items)).sum(dim=1)
        (predicted - (scores - model.mean)).square().sum().backward()
        optimizer.step()

    def report(event, step):
        digest = hashlib.sha256()
        for weight in model.parameters():
            for tensor in (weight, *(x for _, x in sorted(optimizer.state[weight].items()))):
                digest.update(tensor.detach().cpu().numpy().tobytes())
        print(event, step, digest.hexdigest(), flush=True)

    if uri == "-":
        for _ in range(int(steps)):
            train_step()
        report("trained", steps)
        return
    state = {"model": model, "optimizer": optimizer}
    with deltadeck.Checkpointer(state, uri, every=EVERY) as ckpt:
        start = ckpt.restore()
        report("restored", start)
        for step in range(start + 1, int(steps) + 1):
            train_step()
            if str(step) == dies_at:
                ckpt.wait()
                os.kill(os.getpid(), signal.SIGKILL)
            ckpt.step()
            if step % EVERY == 0:
                report("trained", step)


if __name__ == "__main__":
    machine = nullcontext()
    if os.environ.get("TRITON_INTERPRET"):
        from tests.gpu.simulation import simulate

        machine = simulate(threads=1 << 16)
    with machine:
        train(*sys.argv[1:])
