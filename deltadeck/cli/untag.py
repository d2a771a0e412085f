"""`deltadeck untag`."""

from deltadeck.cli.arguments import Store, Tag
from deltadeck.runs.run import Run


def untag(uri: Store, name: Tag) -> None:
    """Remove a tag.

    Example: `deltadeck untag s3://bucket/run prod`
    """
    Run(uri).untag(name)
