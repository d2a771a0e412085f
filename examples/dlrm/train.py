"""Trains a sharded TorchRec DLRM. Kill any rank and start again: it resumes exactly."""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from clicks import BATCH_SIZE, BadClicks, CriteoClicks, GeneratedClicks
from model import build, digest
from torchrec.distributed import TrainPipelineSparseDist

import deltadeck

REPORT_EVERY = 100


def train(args: argparse.Namespace, device: torch.device) -> None:
    place = dist.get_rank(), dist.get_world_size()
    clicks = CriteoClicks(args.criteo_file, *place) if args.criteo_file else GeneratedClicks(*place)
    model, optimizer = build(device)
    pipeline = TrainPipelineSparseDist(model, optimizer, device)

    def train_one_step(step: int) -> None:
        loss, _, _ = pipeline.progress(clicks)
        if step % REPORT_EVERY == 0:
            say(f"step {step} rank {dist.get_rank()} loss {loss:.4f}")
        time.sleep(args.step_delay)

    start = 0
    if args.no_checkpoints:
        for step in range(args.steps):
            train_one_step(step)
    else:
        state = {"model": model, "optimizer": optimizer, "data": clicks}
        with deltadeck.Checkpointer(
            state, args.uri, every=args.every, cache=args.cache
        ) as ckpt:  # 1
            start = ckpt.restore()  # 2
            say(f"starting at step {start}")
            for step in range(start, args.steps):
                train_one_step(step)
                ckpt.step()  # 3

    say(f"finished step {max(start, args.steps)} digest {digest(model, optimizer)}")


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # In one write, since ranks may share the output.


def join_ranks(kind: str) -> torch.device:
    """Returns this rank's device."""
    device, backend = torch.device("cpu"), "gloo"
    if kind == "cuda":
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        store, rank, count = next(dist.rendezvous("env://"))
        if os.environ.get("GROUP_WORLD_SIZE") == "1":
            # torchrun keeps its store over a restart, and gloo would dial the dead ranks in it.
            store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=count)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("criteo_file", type=Path, nargs="?", help="clicks in Criteo's TSV format; else generated")
    add("--steps", type=int, required=True, help=f"batches of {BATCH_SIZE} to train on, in all")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes a GPU for each rank")
    add("--uri", help="a folder or s3://bucket/prefix; in a pod the resource gives it")
    add("--every", help="steps or time between checkpoints, as 100 or 30s")
    add("--cache", help="a local folder to restart from; in a pod the resource gives it")
    add("--step-delay", type=float, default=0.0, metavar="SECONDS", help="pause after each step")
    add("--no-checkpoints", action="store_true", help="train without DeltaDeck, to compare")
    args = parser.parse_args()
    if BATCH_SIZE % int(os.environ.get("WORLD_SIZE", "1")):
        parser.error(f"the number of ranks must divide the batch size, {BATCH_SIZE}")
    if args.steps < 0 or not 0 <= args.step_delay < float("inf"):
        parser.error("--steps and --step-delay take a number from 0 up")
    if args.no_checkpoints and (args.uri or args.every or args.cache):
        parser.error("--no-checkpoints leaves no use for --uri, --every or --cache")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of torch for it")
    return args


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch")  # What torch thinks of TorchRec's calls.
    arguments = parse_args()
    own_device = join_ranks(arguments.device)
    try:
        train(arguments, own_device)
    except (deltadeck.DeltaDeckError, BadClicks) as error:
        sys.exit(f"error: {error}")
    dist.destroy_process_group()
