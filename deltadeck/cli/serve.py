"""`deltadeck serve`."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from deltadeck.cli.options import Uri
from deltadeck.errors import ConfigError
from deltadeck.units import parse_size

TOKEN = "DELTADECK_SERVE_TOKEN"


def serve(
    uri: Uri,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    token_file: Annotated[
        Path | None, typer.Option(help=f"Holds the bearer token. Or set `{TOKEN}`.")
    ] = None,
    host_cache: Annotated[str, typer.Option(help="Memory for cached rows.")] = "1Gi",
    disk: Annotated[
        Path | None, typer.Option(help="A folder for the full copy, to survive a restart.")
    ] = None,
    shared_cache: Annotated[
        str | None,
        typer.Option(help="The URL of a Valkey or Redis.", envvar="DELTADECK_SHARED_CACHE"),
    ] = None,
    table: Annotated[
        list[str] | None, typer.Option(help="Serve only these names or globs. Repeatable.")
    ] = None,
    default: Annotated[
        float | None, typer.Option(help="Fills the row for an id out of range.")
    ] = None,
    async_above: Annotated[
        float | None, typer.Option(help="From this hit rate on, misses get the default row.")
    ] = None,
    poll: Annotated[str, typer.Option(help="How often to look for a checkpoint.")] = "500ms",
    max_request: Annotated[str, typer.Option(help="The largest request.")] = "16Mi",
    max_reply: Annotated[str, typer.Option(help="The largest reply.")] = "256Mi",
) -> None:
    """Serve the newest checkpoint's rows by the Open Inference Protocol, and follow the store.

    Example: `deltadeck serve s3://bucket/run --disk /var/cache/deltadeck --host-cache 8Gi`
    """
    token = _token(token_file)
    limits = parse_size(max_request, "--max-request"), parse_size(max_reply, "--max-reply")
    if not all(limits):
        raise ConfigError("--max-request and --max-reply must be above zero")
    try:  # These load NumPy and Numba, which `ls` has no time for.
        from deltadeck.serve.http import web
        from deltadeck.serve.replica import Replica
    except ModuleNotFoundError as error:
        raise ConfigError(f"serving needs {error.name}: install deltadeck[serve]") from error
    if token is None and not web.is_loopback(host):
        raise ConfigError(f"listening on {host!r} needs a token; set {TOKEN}, or give --token-file")

    replica = Replica(
        uri,
        host_cache=host_cache,
        disk=disk,
        shared_cache=shared_cache,
        tables=table,
        default=default,
        async_above=async_above,
        poll=poll,
    )
    with closing(replica):
        replica.follow(at_once=True)
        web.run(web.Endpoint(replica, token, *limits), host, port)


def _token(file: Path | None) -> str | None:
    try:
        token = file.read_text("utf-8-sig") if file else os.environ.get(TOKEN)
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read a token from {file}: {error}") from error
    if token is None:
        return None
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"{file or TOKEN} must hold a token: one line of ASCII, not empty")
    return token
