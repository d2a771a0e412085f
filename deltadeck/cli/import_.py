"""`deltadeck import`."""

from typing import Annotated

import typer

from deltadeck.cli.export import local_path, report, require_torch
from deltadeck.cli.options import Json, Uri
from deltadeck.store.backends.uri import open_store


def import_(
    source: Annotated[
        str, typer.Argument(help="A DCP folder, safetensors (file or folder) or torch.save file.")
    ],
    uri: Uri,
    step: Annotated[
        int | None,
        typer.Option(min=0, max=1 << 62, help="The steps completed. By default an export's, or 0."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Put all of it under this one name of the state.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Start an empty store from a checkpoint of another format. No code in it is ever run.

    Example: `deltadeck import checkpoint.pt s3://bucket/run --step 5000`
    """
    require_torch("import")
    from deltadeck.convert.importing import import_checkpoint  # Loads torch, which takes seconds.

    store = open_store(uri)
    report(import_checkpoint(local_path(source), store, step, name), "imported", store.uri, as_json)
