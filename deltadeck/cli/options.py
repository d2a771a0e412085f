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
