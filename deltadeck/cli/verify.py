"""`deltadeck verify`."""

import json
from functools import partial
from typing import Annotated

import typer

from deltadeck.cli.options import Json, Uri, parse_step
from deltadeck.errors import Damaged
from deltadeck.progress import byte_progress
from deltadeck.store.backends.uri import open_store
from deltadeck.store.catalog.catalog import Catalog, with_catalog


def verify(
    uri: Uri,
    step: Annotated[str | None, typer.Option(help='Only this step, tag or "best".')] = None,
    newest: Annotated[bool, typer.Option("--newest", help="Only the newest checkpoint.")] = False,
    as_json: Json = False,
) -> None:
    """Read every listed checkpoint and prove it against its digests. Exits with 1 on damage.

    Example: `deltadeck verify s3://bucket/run --newest`
    """
    # These load NumPy and Numba, which `ls` has no time for.
    from deltadeck.verify.checkpoints import Verifier, add_recovery_hint

    def check(catalog: Catalog) -> list[int]:
        one = catalog.find(parse_step(step))
        verifier, steps = Verifier(catalog), []
        for checkpoint in [one] if newest or step is not None else catalog.everything():
            size = partial(verifier.unverified_size, checkpoint.point)
            with byte_progress(f"step {checkpoint.step}", size) as advance:
                verifier.verify(checkpoint.point, advance)
            steps.append(checkpoint.step)
        return steps

    store = open_store(uri)
    try:
        steps = with_catalog(store, check)
    except Damaged as damage:
        raise add_recovery_hint(store, damage) from damage
    if as_json:
        print(json.dumps({"verified": steps}))
    else:
        print(f"{len(steps)} checkpoint(s) verified; the newest is of step {steps[-1]}")
