"""Retrains period by period: each trainer is killed once, while an evaluator follows it."""

import argparse
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from periods import Period, Recommender, read_periods
from unbroken import report

import deltadeck


def supervise(period: Period, ratings_file: Path, stores: str) -> None:
    """Stand in for a cluster, which starts the same program again when it has died."""
    program = Path(__file__).with_name("train.py")
    command = [sys.executable, str(program), str(ratings_file), stores, str(period.number)]
    code = subprocess.call([*command, "--crash-at", str(period.steps // 4)])
    if code == -signal.SIGKILL:
        print(f"period {period.number}: the trainer was killed", file=sys.stderr)
        code = subprocess.call(command)
    if code:
        sys.exit(code)


def evaluate(period: Period, model: Recommender, run: deltadeck.Run, step: int) -> None:
    model.load_state_dict(deltadeck.load(run.uri, step, only=["model"])["model"])
    run.record(step, rmse=period.rmse(model))
    run.tag("prod", "best")


def retrain(period: Period, ratings_file: Path, stores: str) -> None:
    model, optimizer = period.build()
    run = deltadeck.Run(f"{stores}/period-{period.number}")
    # From this call on, and so before the trainer starts, checkpoints are held for the evaluator.
    run.follow("evaluator").close()
    with ThreadPoolExecutor(1) as pool:
        trainer, finished = pool.submit(supervise, period, ratings_file, stores), False
        while not finished:
            finished = trainer.done()
            for checkpoint in run.follow("evaluator", poll="200ms", timeout="1s"):
                evaluate(period, model, run, checkpoint.step)
        trainer.result()

    state = {"model": model, "optimizer": optimizer}
    with deltadeck.Checkpointer(state, run.uri, read_only=True) as ckpt:
        report(period, ckpt.restore("prod"), model, optimizer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="MovieTweetings or MovieLens ratings")
    parser.add_argument("stores", help="a folder or s3://bucket/prefix, for a store each period")
    args = parser.parse_args()
    try:
        for period in read_periods(args.ratings_file):
            retrain(period, args.ratings_file, args.stores)
    except deltadeck.DeltaDeckError as error:
        sys.exit(f"error: {error}")
