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

_BLANKS = string.whitespace + "\ufeff"
# One slash too, because `Path("s3://bucket")` drops the other and must not name a folder.
_SCHEME = re.compile(r"(s3(?=:)|[a-z][a-z0-9+.-]+(?=:/)):(/{0,2})(.*)", re.I | re.S)


def normalize(uri: Uri) -> str:
    """One spelling for each store: `s3://bucket/prefix` or an absolute path."""
    text = os.fspath(uri) if isinstance(uri, str | os.PathLike) else None
    if not isinstance(text, str):
        raise ConfigError(f"the store's URI is of type {type(uri).__name__}; give a str or a Path")
    text = text.strip(_BLANKS)
    if not text:
        raise ConfigError("the store's URI is empty; give a folder or s3://bucket/prefix")
    match = _SCHEME.fullmatch(text)
    if match is None:
        name = _folder(text)
    elif match[1].lower() == "s3":
        name = _prefix(match[2], match[3])
    elif match[1].lower() == "file":
        path = match[3].removeprefix("localhost") if match[2] == "//" else f"/{match[3]}"
        if not path.startswith(("/", "~", "./", "../")):
            raise ConfigError("a file:// URI takes no host; write file:///path")
        name = _folder(unquote(path))
    else:
        raise ConfigError(f"{match[1].lower()}:// is not a kind of store; give a folder or s3://")
    if re.search("[\0\ud800-\udfff]", name) or name != name.strip(_BLANKS):
        raise ConfigError(f"{name!a} is not valid Unicode, or ends in a blank; use another name")
    return name


def _prefix(slashes: str, rest: str) -> str:
    parts = [part for part in rest.split("/") if part]
    if "@" in rest and ":" in rest.partition("@")[0]:
        raise ConfigError("an s3:// URI takes no credentials; give them as boto3 reads them")
    bucket = re.fullmatch(r"[\w.-]+", rest.partition("/")[0])
    if not (slashes and bucket) or {".", ".."} & set(parts):
        raise ConfigError(f"{'s3:' + slashes + rest!r} is not of the form s3://bucket/prefix")
    return "s3://" + "/".join(parts)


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
    if uri.startswith("s3://"):
        from deltadeck.store.backends.s3 import (
            S3Store,  # boto3 takes longer to import than `ls` to run
        )

        return S3Store(uri, timeout)
    return FolderStore(uri)
