"""A store in Google Cloud Storage or Azure Blob Storage, through obstore."""

import html
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from obstore import exceptions
from obstore.store import AzureStore, GCSStore

from deltadeck import settings
from deltadeck.errors import ConfigError, Damaged, StoreError
from deltadeck.store.backends.interface import Bytes, Missing
from deltadeck.store.backends.redaction import redact
from deltadeck.store.backends.remote import Body, Failure, RemoteStore

if TYPE_CHECKING:
    from obstore import ObjectMeta

_PIECE = 256 << 10
_SMALL_BYTES = 256 << 10
_RENEWAL_SECONDS = 2.0
_QUICK = {"read_timeout": "20s", "timeout": "1h"}
_PATIENT = {"timeout": "5m"}
"""obstore's read timeout also runs while it sends, so a large upload must go without one."""
_AZURE_CREDENTIALS = {
    "(account|access|master)_key": "access_key",
    "sas_(key|token)": "sas_token",
    "client_secret": "client_secret",
}


class CloudStore(RemoteStore):
    def __init__(self, uri: str, timeout: float) -> None:
        super().__init__(uri, timeout)
        self._kind: Any = GCSStore if uri.startswith("gs://") else AzureStore
        family = "GOOGLE_" if self._kind is GCSStore else "AZURE_"
        plain, ours = _variables(family, ""), _variables(family, settings.CLOUD_PREFIX)
        if self._kind is AzureStore and "azure_storage_account_name" not in plain | ours:
            raise ConfigError(f"{uri} needs its account's name in AZURE_STORAGE_ACCOUNT_NAME")
        self._config = _config(family.lower(), plain, ours)
        self._given = {name.removeprefix(family.lower()) for name in plain | ours}
        self._secrets = [
            value
            for name, value in (*plain.items(), *ours.items())
            if name.endswith(("key", "secret", "token"))
        ]
        try:
            self._connect()
        except Exception as error:
            raise StoreError(f"cannot open {uri}: {self._redact(_words(error))}") from None

    def exists(self, key: str) -> bool:
        if self._kind is GCSStore:
            return super().exists(key)
        try:  # Azurite answers a range of an empty blob with a header that obstore rejects.
            self.get(key, _SMALL_BYTES)
        except Damaged as damage:
            return not isinstance(damage, Missing)
        return True

    def entries(self, folder: str) -> Iterator[tuple[str, int]]:
        pages: Iterator[Sequence[ObjectMeta]] | None = None
        last = resume_after = ""

        def next_page() -> "Sequence[ObjectMeta]":
            # A failed listing cannot go on. It starts again, and skips what came before.
            nonlocal pages, resume_after
            if pages is None:
                pages, resume_after = iter(self._client.list(folder, chunk_size=1000)), last
            current, pages = pages, None
            page = next(current, ())
            # obstore takes any XML from Google, even a sign-in page, for an empty listing.
            if not (page or last) and self._kind is GCSStore and self._has_probe(folder):
                raise ConnectionError("the reply is not a whole listing; check the endpoint")
            pages = current
            return page

        while page := self._request("list", folder, next_page):
            for item in page:
                last = max(last, key := item["path"])
                if key > resume_after and key.rpartition("/")[0] == folder:
                    yield key, item["size"]

    def _has_probe(self, folder: str) -> bool:
        try:
            self._client.get(f"{folder}/probe")
        except FileNotFoundError:
            return False
        return True

    def _connect(self) -> None:
        self._connected = time.monotonic()
        self._client, self._uploader = self._new_client(_QUICK), None

    def _new_client(self, timeouts: dict[str, str]) -> Any:
        return self._kind(
            self._bucket,
            prefix=self._prefix or None,
            config={k: v for k, v in timeouts.items() if k not in self._given} | self._config,
            retry_config={"max_retries": 0},
        )

    def _send(self, key: str, data: Bytes, exclusive: bool) -> bool:
        client = self._client
        if len(data) > _SMALL_BYTES:
            client = self._uploader = self._uploader or self._new_client(_PATIENT)
        try:
            client.put(key, data, mode="create" if exclusive else "overwrite", use_multipart=False)
        except exceptions.AlreadyExistsError:
            if not exclusive:
                raise
            return False
        return True

    @contextmanager
    def _receive(self, key: str, span: range | None) -> Iterator[Body]:
        reply = self._client.get(key, options={"range": (span.start, span.stop)} if span else {})
        start, stop = reply.range
        yield Body(stop - start, _Pieces(reply.stream(_PIECE)).readinto)

    def _remove(self, key: str) -> None:
        self._client.delete(key)

    def _describe(self, error: Exception) -> Failure:
        text = _words(error)
        # obstore keeps a reply's status and body only in the text of its errors.
        reply = re.search(r"status code: (\d{3})[^:]*:?(.*)", text, re.S)
        if reply is None:
            if isinstance(error, FileNotFoundError) and "Bulk delete" in text:
                return Failure(text, 404, "BlobNotFound")  # Azure deletes by a batch of one.
            return Failure(text, passing=isinstance(error, ConnectionError) or "HTTP error" in text)
        status, body = int(reply[1]), reply[2]
        fields = dict(re.findall(r"<(Code|Message|Details)>([^<]*)</", body))
        if status in (401, 403) and time.monotonic() - self._connected >= _RENEWAL_SECONDS:
            try:  # A file of credentials may have been replaced, or be half written.
                self._connect()
            except exceptions.BaseError as unreadable:
                return Failure(_words(unreadable), status)
        said = " ".join(fields[name] for name in ("Message", "Details") if name in fields)
        return Failure(html.unescape(said) or text, status, fields.get("Code", ""))

    def _redact(self, message: str) -> str:
        return redact(message, self._secrets)


class _Pieces:
    """Copies a stream's pieces into place, each while it is still in the CPU's cache."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._rest = iter(pieces), memoryview(b"")

    def readinto(self, buffer: memoryview) -> int:
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _variables(family: str, prefix: str) -> dict[str, str]:
    """Return the set variables of a cloud, under obstore's names for them."""
    return {
        name.removeprefix(prefix).lower(): value.strip()
        for name, value in os.environ.items()
        if name.startswith(prefix + family) and value.strip()
    }


def _config(family: str, plain: dict[str, str], ours: dict[str, str]) -> dict[str, str]:
    """Return what to lay over the plain variables, which obstore reads by itself."""
    config = dict(ours)
    if any(value.startswith("http://") for value in (plain | ours).values()):
        config.setdefault(f"{family}allow_http", "true")
    for pattern, kind in _AZURE_CREDENTIALS.items():
        # Otherwise the program's own credentials could come before ours in obstore's order.
        if family == "azure_" and any(re.search(pattern, name) for name in ours):
            config.setdefault("azure_credential_type", kind)
    return config


def _words(error: BaseException) -> str:
    return str(error).partition("\n\nDebug source:")[0]
