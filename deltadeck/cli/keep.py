"""`deltadeck keep`."""

from deltadeck.cli.arguments import Store, Which
from deltadeck.cli.options import parse_step
from deltadeck.runs.run import Run


def keep(uri: Store, step: Which) -> None:
    """Retain a checkpoint until it is released.

    Example: `deltadeck keep s3://bucket/run 5000`
    """
    Run(uri).keep(parse_step(step))
