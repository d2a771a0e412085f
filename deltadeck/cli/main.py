"""The command itself: its verbs, and how an error reaches the user."""

import sys

import typer

from deltadeck.cli import (
    demo,
    export,
    follow,
    import_,
    inspect,
    keep,
    ls,
    merge,
    record,
    release,
    serve,
    tag,
    untag,
    verify,
)
from deltadeck.errors import ConfigError, DeltaDeckError

app = typer.Typer(
    help="Exact delta checkpoints for recommendation models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (
    demo.demo,
    ls.ls,
    inspect.inspect,
    tag.tag,
    untag.untag,
    record.record,
    keep.keep,
    release.release,
    follow.follow,
    verify.verify,
    merge.merge,
    export.export,
    import_.import_,
    serve.serve,
):
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    """Exits with 2 for a mistake in the arguments, and with 1 for any other failure."""
    try:
        app(prog_name="deltadeck")
    except DeltaDeckError as error:
        print(f"deltadeck: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
