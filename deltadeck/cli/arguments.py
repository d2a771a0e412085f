"""The arguments that the verbs which label a checkpoint share."""

from typing import Annotated

import typer

Store = Annotated[
    str, typer.Argument(metavar="URI", help="A folder, or s3://, gs:// or az://bucket/prefix.")
]
"""Unlike `options.Uri` it has no default, since more arguments follow it."""
Which = Annotated[str, typer.Argument(metavar="STEP", help='A step, a tag or "best".')]
Tag = Annotated[str, typer.Argument(help="The tag's name.")]
