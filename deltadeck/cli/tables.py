"""Prints the tables of `ls` and `inspect`."""

import sys
from collections.abc import Collection, Iterable, Sequence

_UNLIMITED = 1 << 20


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text: Collection[str]
) -> None:
    """Columns are numbers, but for those headed as in `text`. Into a pipe a row is one line."""
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(name, overflow="fold")
        if name in text
        else Column(name, justify="right", no_wrap=True)
        for name in headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else _UNLIMITED
    # Names are the user's text, never markup.
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
