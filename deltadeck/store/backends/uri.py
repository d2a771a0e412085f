"""From a URI as a user writes it to a store."""

import os
import re
import string
from pathlib import Path
from urllib.parse import unquote

from deltadeck.errors import ConfigError
from deltadeck.store.backends.folder import FolderStore
from deltadeck.store.backends.interface import TIMEOUT, Store

Uri = str | os.PathLike[str]

KINDS = "a folder, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix"

_BUCKETS = {"s3": "bucket", "gs": "bucket", "az": "container"}
_BLANKS = string.whitespace + "\ufeff"
# One slash too, because `Path("s3://bucket")` drops the other and must not name a folder.
_SCHEME = re.compile(r"((?:s3|gs|az)(?=:)|[a-z][a-z0-9+.-]+(?=:/)):(/{0,2})(.*)", re.I | re.S)


def normalize(uri: Uri) -> str:
    """Return the one spelling of a store: `scheme://bucket/prefix` or an absolute path."""
    text = os.fspath(uri) if isinstance(uri, str | os.PathLike) else None
    if not isinstance(text, str):
        raise ConfigError(f"the store's URI is of type {type(uri).__name__}; give a str or a Path")
    text = text.strip(_BLANKS)
    if not text:
        raise ConfigError(f"the store's URI is empty; give {KINDS}")
    match = _SCHEME.fullmatch(text)
    if match is None:
        name = _folder(text)
    elif match[1].lower() in _BUCKETS:
        name = _prefix(match[1].lower(), match[2], match[3])
    elif match[1].lower() == "file":
        path = match[3].removeprefix("localhost") if match[2] == "//" else f"/{match[3]}"
        if not path.startswith(("/", "~", "./", "../")):
            raise ConfigError("a file:// URI takes no host; write file:///path")
        name = _folder(unquote(path))
    else:
        raise ConfigError(f"{match[1].lower()}:// is not a kind of store; give {KINDS}")
    if re.search("[\0\ud800-\udfff]", name) or name != name.strip(_BLANKS):
        raise ConfigError(f"{name!a} is not valid Unicode, or ends in a blank; use another name")
    return name


def _prefix(scheme: str, slashes: str, rest: str) -> str:
    parts = [part for part in rest.split("/") if part]
    if ("@" in rest and ":" in rest.partition("@")[0]) or re.search(r"[?&]sig=", rest):
        raise ConfigError(f"{scheme}:// takes no credentials; give them in the environment")
    bucket = re.fullmatch(r"[\w.-]+", rest.partition("/")[0])
    if not (slashes and bucket) or {".", ".."} & set(parts):
        written = f"{scheme}:{slashes}{rest}"
        raise ConfigError(f"{written!r} is not of the form {scheme}://{_BUCKETS[scheme]}/prefix")
    return f"{scheme}://" + "/".join(parts)


def _folder(path: str) -> str:
    try:
        return str(Path(path).expanduser().resolve())
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(f"{path!a} names no folder: {error}") from error


def open_store(uri: Uri, timeout: float = TIMEOUT) -> Store:
    """Return the store at a URI. Nothing is read or written yet.

    A request that the store throttles is repeated for up to `timeout` seconds.
    """
    uri = normalize(uri)
    if uri.startswith("/"):
        return FolderStore(uri)
    # The clients take longer to import than `ls` takes on a folder.
    if uri.startswith("s3://"):
        from deltadeck.store.backends.s3 import S3Store

        return S3Store(uri, timeout)
    from deltadeck.store.backends.cloud import CloudStore

    return CloudStore(uri, timeout)
