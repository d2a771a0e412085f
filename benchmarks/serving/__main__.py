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
    "others",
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
PAGE = Path(__file__).parents[2] / "docs/serving.md"


def cell(value):
    if isinstance(value, str) or value < 2:
        return value if isinstance(value, str) else f"{value:.3g}"
    return f"{value:,.1f}" if value < 20 and isinstance(value, float) else f"{value:,.0f}"


def show(title, lines):
    """Print a table as its lines come, and return it."""
    print(f"\n{title}\n")
    table = ""
    for line in lines:
        text = "" if table else f"| {' | '.join(line)} |\n|{'---|' * len(line)}\n"
        text += f"| {' | '.join(map(cell, line.values()))} |\n"
        print(text, end="", flush=True)
        table += text
    return table


def write_table(title, table):
    """Put a table at the end of the page's section of this title, in place of the last one."""
    before, heading, rest = PAGE.read_text().rpartition(f"\n### {title}\n")
    assert heading, f"{PAGE} has no section {title}"
    section, mark, after = rest.partition("\n#")
    method = section.partition("\n|")[0].rstrip()
    PAGE.write_text(f"{before}{heading}{method}\n\n{table}{mark}{after}")


def main(
    device: str = "cpu",
    rows: int = 1_000_000,
    dim: int = 128,
    only: Part = "targets",
    write: bool = False,
):
    """With a GPU as the device, the default is the latency table. --write updates the page."""
    logging.getLogger("deltadeck").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        @cache
        def run(dim, rows=rows):
            (own := Path(folder, f"{rows}x{dim}")).mkdir()
            return stack.enter_context(trained(own, rows, dim))

        parts = {
            "threads": ("Two threads", lambda: concurrency.thread_lines(run(dim))),
            "keys": ("By raw id", lambda: features.key_lines(map(run, (NARROW, dim)))),
            "pooled": (
                "Pooled lookups",
                lambda: features.pooled_lines(map(run, (NARROW, dim))),
            ),
            "http": ("Under wrk", lambda: network.lines(run(NARROW), Path(folder))),
            "latency": ("Latency", lambda: latency.lines(run(dim), device)),
            "refreshes": ("During a refresh", lambda: concurrency.refresh_lines(run(dim))),
            "freshness": ("Refreshes", lambda: freshness.lines(run(dim), device)),
            "hits": ("Hit rates", lambda: hit_rates.lines(run(4, hit_rates.ROWS), device)),
        }
        groups = {"all": parts, "others": parts.keys() - TARGETS}
        groups["targets"] = TARGETS if device == "cpu" else ["latency"]
        for name, (title, lines) in parts.items():
            if name in groups.get(only, [only]):
                table = show(title, lines())
                if write:
                    write_table(title, table)


if __name__ == "__main__":
    typer.run(main)
