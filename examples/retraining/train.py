"""Trains one period, starting from the checkpoint that the period before has tagged `prod`."""

import argparse
import os
import signal
import sys
from pathlib import Path

from periods import CHECKPOINT_EVERY, PERIODS, POPULARITY_SINCE, Period, read_periods

import deltadeck


def train(period: Period, stores: str, crash_at: int | None) -> None:
    model, optimizer = period.build()
    start = None
    if period.number > 1:
        new = ["model.popularity"] if period.number == POPULARITY_SINCE else []
        start = deltadeck.WarmStart(f"{stores}/period-{period.number - 1}", "prod", new=new)
    with deltadeck.Checkpointer(
        {"model": model, "optimizer": optimizer},
        f"{stores}/period-{period.number}",
        every=CHECKPOINT_EVERY,
        init_from=start,
        retention=deltadeck.Retention(keep_last=1, keep_best=1, by="rmse", mode="min"),
    ) as ckpt:
        for step in range(ckpt.restore(), period.steps):
            if step == crash_at:
                os.kill(os.getpid(), signal.SIGKILL)
            period.train_step(model, optimizer, step)
            ckpt.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings_file", type=Path, help="MovieTweetings or MovieLens ratings")
    parser.add_argument("stores", help="a folder or s3://bucket/prefix, for a store each period")
    parser.add_argument("period", type=int, choices=range(1, PERIODS + 1))
    parser.add_argument("--crash-at", type=int, metavar="STEP", help="die of SIGKILL there")
    args = parser.parse_args()
    try:
        train(read_periods(args.ratings_file)[args.period - 1], args.stores, args.crash_at)
    except deltadeck.DeltaDeckError as error:
        sys.exit(f"error: {error}")
