"""The arguments that several verbs share."""

from typing import Annotated

import typer

from deltadeck import settings

Uri = Annotated[
    str,
    typer.Argument(
        help="A folder, or s3://, gs:// or az://bucket/prefix.",
        envvar=settings.URI,
        show_default=False,
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Step = Annotated[
    str | None, typer.Option(help='This step, tag or "best", and not the newest checkpoint.')
]


def parse_step(text: str | None) -> int | str | None:
    """Return a step as a number, and a tag as it is."""
    return int(text) if text and text.strip().isdecimal() else text
