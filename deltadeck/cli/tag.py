"""`deltadeck tag`."""

from typing import Annotated

import typer

from deltadeck.cli.arguments import Store, Tag
from deltadeck.cli.options import parse_step
from deltadeck.runs.run import Run


def tag(
    uri: Store,
    name: Tag,
    step: Annotated[
        str | None, typer.Argument(help='A step, a tag or "best"; by default the newest.')
    ] = None,
) -> None:
    """Point a tag at a checkpoint, which is retained until the tag is moved or removed.

    Example: `deltadeck tag s3://bucket/run prod best`
    """
    run = Run(uri)
    run.tag(name, parse_step(step))
    print(f"{name} is step {run.checkpoint(name).step}")
