"""`python -m benchmarks.serving [--only PART] [--device cuda]`: docs/serving.md's tables."""

import logging
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Literal

import typer

from benchmarks.serving import concurrency, features, freshness, hit_rates, latency, network
from benchmarks.serving.workload import trained

Part = Literal[
    "targets",
    "all",
    "threads",
    "refreshes",
    "keys",
    "pooled",
    "http",
    "latency",
    "freshness",
    "hits",
]
TARGETS = "threads", "refreshes", "keys", "pooled", "http"
"""The parts that run by default."""
NARROW = 32


def cell(value):
    if isinstance(value, str) or value < 2:
        return value if isinstance(value, str) else f"{value:.3g}"
    return f"{value:,.1f}" if value < 20 and isinstance(value, float) else f"{value:,.0f}"


def show(title, lines):
    print(f"\n{title}\n")
    for number, line in enumerate(lines):
        if not number:
            print("|", " | ".join(line), "|\n|" + "---|" * len(line))
        print("|", " | ".join(map(cell, line.values())), "|", flush=True)


def main(device: str = "cpu", rows: int = 1_000_000, dim: int = 128, only: Part = "targets"):
    """With a GPU as the device, the default is the latency table."""
    logging.getLogger("deltadeck").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        @cache
        def run(dim, rows=rows):
            (own := Path(folder, f"{rows}x{dim}")).mkdir()
            return stack.enter_context(trained(own, rows, dim))

        parts = {
            "threads": ("Lookups a second", lambda: concurrency.thread_lines(run(dim))),
            "keys": ("Raw ids, microseconds", lambda: features.key_lines(map(run, (NARROW, dim)))),
            "pooled": (
                "Pooled, microseconds",
                lambda: features.pooled_lines(map(run, (NARROW, dim))),
            ),
            "http": ("Requests a second", lambda: network.lines(run(NARROW), Path(folder))),
            "latency": ("Latency, microseconds", lambda: latency.lines(run(dim), device)),
            "refreshes": ("Refreshes, microseconds", lambda: concurrency.refresh_lines(run(dim))),
            "freshness": ("Freshness", lambda: freshness.lines(run(dim), device)),
            "hits": ("Hit rates", lambda: hit_rates.lines(run(4, hit_rates.ROWS), device)),
        }
        groups = {"all": parts, "targets": TARGETS if device == "cpu" else ["latency"]}
        for name, (title, lines) in parts.items():
            if name in groups.get(only, [only]):
                show(title, lines())


if __name__ == "__main__":
    typer.run(main)
