"""`deltadeck export`."""

import json
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deltadeck.cli.options import Json, Step, Uri, parse_step
from deltadeck.errors import ConfigError
from deltadeck.store.backends.uri import open_store
from deltadeck.units import format_size

if TYPE_CHECKING:
    from deltadeck.convert.stream import Summary


class Format(StrEnum):
    safetensors = "safetensors"
    torch = "torch"
    dcp = "dcp"


def export(
    uri: Uri,
    out: Annotated[
        str, typer.Argument(help="A local file, or for DCP a folder. It must not exist yet.")
    ],
    kind: Annotated[
        Format | None,
        typer.Option("--format", help="By default torch for .pt and .pth, and else safetensors."),
    ] = None,
    step: Step = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Only this name of the state. May be repeated.")
    ] = None,
    rank: Annotated[int, typer.Option(help="Whose state, where the ranks' differs.")] = 0,
    as_json: Json = False,
) -> None:
    """Write a checkpoint as safetensors, a torch.save file or DCP, proved against its digests.

    Example: `deltadeck export s3://bucket/run model.safetensors --only model`
    """
    # These load NumPy, Numba and torch, which `ls` has no time for.
    from deltadeck.convert import exporting

    path = local_path(out)
    if kind is Format.torch or (kind is None and path.suffix.lower() in (".pt", ".pth")):
        require_torch("a torch.save file")
        from deltadeck.convert.torch_writer import write
    elif kind is Format.dcp:
        require_torch("--format dcp")
        from deltadeck.convert.dcp_writer import write
    else:
        from deltadeck.convert.safetensors import write

    summary = exporting.export(open_store(uri), path, write, parse_step(step), rank, only or ())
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
