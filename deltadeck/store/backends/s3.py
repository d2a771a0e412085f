"""A store under a prefix of an S3 bucket."""

import io
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPException
from typing import Any, cast

from botocore import exceptions
from urllib3.exceptions import HTTPError

from deltadeck.store.backends.interface import Bytes, Missing
from deltadeck.store.backends.remote import Body, Failure, RemoteStore
from deltadeck.store.backends.s3_access import Access
from deltadeck.store.backends.s3_options import Options

_BROKEN = (
    *(exceptions.ConnectionError, exceptions.ConnectionClosedError, exceptions.ReadTimeoutError),
    *(exceptions.ResponseStreamingError, exceptions.IncompleteReadError),
    *(HTTPError, HTTPException, OSError),
)
Page = tuple[Sequence[tuple[str, int]], str | None]
"""Some keys with their sizes, and the token that leads to the next page."""


class _ViewFile(io.RawIOBase):
    """A buffer as the file that botocore wants. Its reads are views, so nothing is copied."""

    def __init__(self, view: memoryview) -> None:
        self._view, self._position = view, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, len(self._view))[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        piece = self._view[self._position : None if size < 0 else self._position + size]
        self._position += len(piece)
        return cast(bytes, piece)


class S3Store(RemoteStore):
    def __init__(self, uri: str, timeout: float) -> None:
        super().__init__(uri, timeout)
        self._options = Options.from_environment()
        self._access = Access(uri, self._options.addressing)
        self._target: dict[str, Any] = {"Bucket": self._bucket, **self._options.for_request()}

    def entries(self, folder: str) -> Iterator[tuple[str, int]]:
        token = None
        while True:
            entries, token = self._request("list", folder, partial(self._page, f"{folder}/", token))
            yield from entries
            if token is None:
                return

    def _page(self, prefix: str, token: str | None) -> Page:
        onward: dict[str, Any] = {"ContinuationToken": token} if token else {}
        page = self._access.client.list_objects_v2(
            **self._target, Prefix=self._prefix + prefix, Delimiter="/", **onward
        )
        more, token = page.get("IsTruncated"), page.get("NextContinuationToken")
        # boto3 takes any reply with status 200, even a sign-in page, for an empty listing.
        if more is None or (more and not token):
            raise ValueError("the reply is not a whole S3 listing; check the endpoint")
        items = page.get("Contents", ())
        entries = [(item["Key"].removeprefix(self._prefix), item["Size"]) for item in items]
        return entries, token if more else None

    def _send(self, key: str, data: Bytes, exclusive: bool) -> bool:
        extras = self._options.for_upload(data)
        if exclusive:
            extras["IfNoneMatch"] = "*"
        try:
            with memoryview(data) as view:
                body: Any = _ViewFile(view)
                self._access.client.put_object(
                    **self._target, Key=self._prefix + key, Body=body, **extras
                )
        except exceptions.ClientError as error:
            if exclusive and _code(error) == "PreconditionFailed":
                return False
            if exclusive and _code(error) == "NotImplemented":
                raise ValueError(
                    f"{_message(error)}; the store must have conditional writes (If-None-Match),"
                    " which keep two writers apart"
                ) from None
            raise
        return True

    @contextmanager
    def _receive(self, key: str, span: range | None) -> Iterator[Body]:
        part: dict[str, Any] = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        try:
            reply = self._access.client.get_object(**self._target, Key=self._prefix + key, **part)
        except exceptions.ClientError as error:
            if _code(error) == "AccessDenied" and self._is_unlisted(key):
                raise Missing(self.uri, key) from None
            raise
        if "ETag" not in reply:
            reply["Body"].close()
            raise ValueError("the reply is not an S3 object; check the endpoint")
        # botocore and urllib3 copy each read through a new buffer. Under them lies the standard
        # library's response, which receives straight into ours.
        with closing(reply["Body"]._raw_stream) as stream:  # type: ignore[attr-defined]
            response = stream._fp
            yield Body(reply["ContentLength"], response.readinto)
            if response.isclosed() or not reply["ContentLength"]:
                stream.drain_conn()

    def _is_unlisted(self, key: str) -> bool:
        """Under a policy that lets us list only a prefix, S3 denies a GET of a missing key."""
        with suppress(exceptions.ClientError):
            return all(listed != key for listed, _ in self._page(key, None)[0])
        return False

    def _remove(self, key: str) -> None:
        self._access.client.delete_object(**self._target, Key=self._prefix + key)

    def _describe(self, error: Exception) -> Failure:
        if isinstance(error, exceptions.ClientError):
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            renewed = status in (400, 401, 403) and self._access.renew()
            message = _message(error)
            return Failure(message + Options.advice(message), status, _code(error), renewed)
        renewed = isinstance(error, exceptions.NoCredentialsError) and self._access.renew()
        broken = isinstance(error, _BROKEN) and not isinstance(error, FileNotFoundError)
        return Failure(str(error), passing=renewed or broken)

    def _redact(self, message: str) -> str:
        return self._access.redact(message)


def _code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code") or ""


def _message(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Message") or "refused"
