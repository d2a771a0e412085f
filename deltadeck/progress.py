"""A progress bar for long reads, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial


@contextmanager
def byte_progress(
    what: str, total: int | Callable[[], int], show: bool = True
) -> Iterator[Callable[[int], None]]:
    """Yield the function to call with each count of bytes done. `total` may be computed lazily."""
    if not (show and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = *progress.Progress.get_default_columns(), progress.TransferSpeedColumn()
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(what, total=total() if callable(total) else total))
