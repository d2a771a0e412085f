"""`deltadeck export`."""

import json
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deltadeck.cli.options import Json, Uri
from deltadeck.errors import ConfigError
from deltadeck.store.backends.uri import open_store
from deltadeck.units import format_size

if TYPE_CHECKING:
    from deltadeck.convert.stream import Summary


class Format(StrEnum):
    safetensors = "safetensors"
    dcp = "dcp"


def export(
    uri: Uri,
    out: Annotated[
        str, typer.Argument(help="A local file, or for DCP a folder. It must not exist yet.")
    ],
    kind: Annotated[Format, typer.Option("--format", help="What to write.")] = Format.safetensors,
    step: Annotated[int | None, typer.Option(help="This step, and not the newest.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Only this name of the state. May be repeated.")
    ] = None,
    rank: Annotated[int, typer.Option(help="Whose state, where the ranks' differs.")] = 0,
    as_json: Json = False,
) -> None:
    """Write a checkpoint as safetensors or DCP, proved against its digests.

    Example: `deltadeck export s3://bucket/run model.safetensors --only model`
    """
    # These load NumPy, Numba and torch, which `ls` has no time for.
    from deltadeck.convert import exporting

    if kind is Format.dcp:
        require_torch("--format dcp")
        from deltadeck.convert.dcp_writer import write
    else:
        from deltadeck.convert.safetensors import write

    summary = exporting.export(open_store(uri), local_path(out), write, step, rank, only or ())
    report(summary, "exported", out, as_json)


def local_path(text: str) -> Path:
    if "://" in text:
        raise ConfigError(f"{text} is not a local path; other formats are read and written locally")
    return Path(text).expanduser()


def require_torch(what: str) -> None:
    if find_spec("torch") is None:
        raise ConfigError(f"{what} needs PyTorch: install deltadeck[train]")


def report(summary: "Summary", verb: str, target: str, as_json: bool) -> None:
    step, names, tensors, size = summary
    if as_json:
        print(json.dumps({"step": step, "names": names, "tensors": tensors, "bytes": size}))
    else:
        print(
            f"{verb} step {step} to {target}: {tensors:,} tensor(s), {format_size(size)},"
            f" under {', '.join(map(json.dumps, names))}"
        )
