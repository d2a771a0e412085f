"""`deltadeck release`."""

from deltadeck.cli.arguments import Store, Which
from deltadeck.cli.options import parse_step
from deltadeck.runs.run import Run


def release(uri: Store, step: Which) -> None:
    """Leave a kept checkpoint to the run's retention, so that a later merge may drop it.

    Example: `deltadeck release s3://bucket/run 5000`
    """
    run = Run(uri)
    checkpoint = run.checkpoint(parse_step(step))
    run.release(parse_step(step))
    if checkpoint.tags:
        print(f"step {checkpoint.step} stays while it is tagged {', '.join(checkpoint.tags)}")
