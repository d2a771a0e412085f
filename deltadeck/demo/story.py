"""Trains, kills, resumes and compares, and reports each stage as it happens."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from deltadeck.demo.ratings import Ratings
from deltadeck.demo.runs import Job, run_with_deltas, run_with_full_checkpoints
from deltadeck.errors import DeltaDeckError
from deltadeck.units import format_size

STEPS = 400
EVERY = 20
KILL_AT = 250


def tell(ratings: Ratings, source: str) -> Iterator[str]:
    """The demo's output, line by line. Raises unless the resumed run equals the unbroken one."""
    job = Job(*ratings.split(), STEPS, EVERY)
    yield (
        f"Training a recommender on {len(ratings):,} {source}: "
        f"{ratings.user_count:,} users, {ratings.item_count:,} items."
    )
    yield f"Each run takes {STEPS} steps, with a checkpoint every {EVERY}.\n"

    with TemporaryDirectory(prefix="deltadeck-demo-") as folder:
        store = Path(folder, "store")
        unbroken = run_with_full_checkpoints(job, Path(folder, "full.pt"))
        yield (
            "1. Unbroken, with torch.save: the held-out error went from "
            f"{unbroken.first_error:.4f} to {unbroken.last_error:.4f}."
        )
        killed = run_with_deltas(job, store, KILL_AT)
        yield f"2. With DeltaDeck: killed by SIGKILL at step {KILL_AT}."
        resumed = run_with_deltas(job, store)
        yield f"3. A new process resumed at step {resumed.start} and trained to step {STEPS}.\n"

    yield "SHA-256 of the weights and the optimizer state"
    yield f"  unbroken  {unbroken.digest}"
    yield f"  resumed   {resumed.digest}"
    if not resumed.start:
        raise DeltaDeckError("no checkpoint outlived the kill, so the run started over")
    if resumed.digest != unbroken.digest:
        raise DeltaDeckError("the resumed run differs from the unbroken one")
    yield "  The two are equal, bit for bit.\n"

    yield _row("", "median stall", "median size", "all checkpoints")
    yield _costs("torch.save", unbroken.stalls, unbroken.sizes)
    yield _costs("DeltaDeck", killed.stalls + resumed.stalls, killed.sizes + resumed.sizes)


def _costs(name: str, stalls: list[float], sizes: list[int]) -> str:
    stall = f"{1000 * median(stalls):.1f} ms"
    return _row(name, stall, format_size(median(sizes)), format_size(sum(sizes)))


def _row(name: str, *figures: str) -> str:
    return f"{name:<12}" + "".join(f"{figure:>17}" for figure in figures)
