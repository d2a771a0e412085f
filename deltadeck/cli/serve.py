"""`deltadeck serve`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from deltadeck.cli.options import Uri
from deltadeck.errors import ConfigError
from deltadeck.units import parse_size

if TYPE_CHECKING:
    from deltadeck.serve.keys import Keys

TOKEN = "DELTADECK_SERVE_TOKEN"


def serve(
    uri: Uri,
    step: Annotated[
        str | None,
        typer.Option(
            help="A kept step to stay on, or a tag to follow. Else the newest finite one."
        ),
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option(help="`TABLE=KEYS`: look that table up by raw id. Repeatable. Or `auto`."),
    ] = None,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that answer.")] = 1,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain.")] = None,
    tls_key: Annotated[
        Path | None, typer.Option(help="Its private key, if that is in a file of its own.")
    ] = None,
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
        float | None, typer.Option(help="Fills the row for an id that has none.")
    ] = None,
    async_above: Annotated[
        float | None, typer.Option(help="From this hit rate on, misses get the default row.")
    ] = None,
    poll: Annotated[str, typer.Option(help="How often to look for a checkpoint.")] = "500ms",
    max_request: Annotated[str, typer.Option(help="The largest request.")] = "16Mi",
    max_reply: Annotated[str, typer.Option(help="The largest reply.")] = "256Mi",
    reply_memory: Annotated[
        str, typer.Option(help="Memory for all requests and replies in flight.")
    ] = "512Mi",
) -> None:
    """Serve a checkpoint's rows by the Open Inference Protocol, and follow the store.

    Example: `deltadeck serve s3://bucket/run --step prod --disk /var/cache/run --workers 4`
    """
    token, raw_ids = _token(token_file), _keys(keys)
    sizes = {"--max-request": max_request, "--max-reply": max_reply, "--reply-memory": reply_memory}
    limits = [parse_size(size, name) for name, size in sizes.items()]
    if not all(limits):
        raise ConfigError(f"{', '.join(sizes)} must be above zero")
    if tls_key and not tls_cert:
        raise ConfigError("--tls-key needs --tls-cert")
    try:  # These load NumPy and Numba, which `ls` has no time for.
        from deltadeck.serve.cache.tiers import Tiers
        from deltadeck.serve.http.endpoint import Limits, is_loopback
        from deltadeck.serve.http.listener import Certificate
        from deltadeck.serve.http.run import run
        from deltadeck.serve.replica import Replica, Workers
    except ModuleNotFoundError as error:
        raise ConfigError(f"serving needs {error.name}: install deltadeck[serve]") from error
    if token is None and not is_loopback(host):
        raise ConfigError(f"listening on {host!r} needs a token; set {TOKEN}, or give --token-file")
    certificate = Certificate(tls_cert, tls_key) if tls_cert else None
    tiers = Tiers(shared_cache, default, async_above)

    def make_replica(pool: Workers | None) -> Replica:
        return Replica(
            uri,
            tiers,
            step=int(step) if step and re.fullmatch(r"\s*-?[0-9]+\s*", step) else step,
            keys=raw_ids,
            tables=table,
            host_cache=host_cache,
            disk=disk,
            poll=poll,
            workers=pool,
        )

    run(
        tiers,
        make_replica,
        host=host,
        port=port,
        workers=workers,
        token=token,
        certificate=certificate,
        limits=Limits(*limits),
    )


def _keys(given: list[str] | None) -> "Keys":
    if given == ["auto"]:
        return "auto"
    keys: dict[str, str] = {}
    for pair in given or ():
        table, _, tensor = map(str.strip, pair.partition("="))
        if not (table and tensor) or keys.setdefault(table, tensor) != tensor:
            raise ConfigError(
                f"--keys is {pair!r}; write TABLE=KEYS once for each table, or only auto"
            )
    return keys or None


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
