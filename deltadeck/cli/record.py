"""`deltadeck record`."""

from typing import Annotated

import typer

from deltadeck.cli.arguments import Store, Which
from deltadeck.cli.options import parse_step
from deltadeck.errors import ConfigError
from deltadeck.runs.run import Run


def record(
    uri: Store,
    step: Which,
    metrics: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...", help="The metrics.")],
) -> None:
    """Add metrics to a checkpoint.

    Example: `deltadeck record s3://bucket/run 5000 auc=0.81 loss=0.42`
    """
    Run(uri).record(parse_step(step), **dict(map(_parse_metric, metrics)))


def _parse_metric(text: str) -> tuple[str, float]:
    name, _, value = (part.strip() for part in text.rpartition("="))
    if name == "step":
        raise ConfigError('a metric cannot be named "step"; give it another name')
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise ConfigError(f"{text!r} is no metric; write a name and a number, as auc=0.81")
