"""A store under a prefix of an S3 bucket."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

import tenacity
from botocore import exceptions
from urllib3.exceptions import HTTPError

from deltadeck.errors import Damaged, DeltaDeckError, StoreError
from deltadeck.store.backends.interface import TIMEOUT, Bytes, Missing, Store
from deltadeck.store.backends.s3_access import Access

_PIECE = 1 << 20
"""urllib3 copies each read through a new buffer, which is quick only while that is small."""

_HINTS = {
    "NoSuchBucket": "the bucket does not exist",
    "InvalidAccessKeyId": "the store does not know the access key",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "AccessDenied": "access is denied to these credentials",
    "403": "access is denied to these credentials",
}
_BROKEN_BODY = (exceptions.ResponseStreamingError, exceptions.IncompleteReadError, HTTPError)


class _Interrupted(StoreError):
    """A failure that boto3 does not retry by itself, though another try may succeed."""


_retry = tenacity.retry(
    retry=tenacity.retry_if_exception_type(_Interrupted),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_random_exponential(0.1),
    reraise=True,
)


class S3Store(Store):
    """Every object is written by one PUT, so no multipart upload is ever left behind."""

    readers = 8

    def __init__(self, uri: str, timeout: float = TIMEOUT) -> None:
        self.uri, self._timeout = uri, timeout
        self._bucket, _, prefix = uri.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._access = Access(uri)

    def prepare(self) -> None:
        """A bucket has no folders to make, and making the bucket is its owner's choice."""

    @_retry
    def put(self, key: str, data: Bytes) -> None:
        with self._errors("write", key):
            client = self._access.client
            client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=bytes(data))

    @_retry
    def create(self, key: str, data: bytes) -> bool:
        client, name = self._access.client, self._prefix + key
        with self._errors("write", key):
            try:
                client.put_object(Bucket=self._bucket, Key=name, Body=data, IfNoneMatch="*")
            except exceptions.ClientError as error:
                if _code(error) != "PreconditionFailed":
                    raise
                # Our own put answers thus too, when it is retried after a lost reply.
                with closing(client.get_object(Bucket=self._bucket, Key=name)["Body"]) as old:
                    return old.read(len(data) + 1) + old.read(1) == data
        return True

    @_retry
    def get(self, key: str, limit: int) -> bytes:
        with self._errors("read", key):
            reply = self._access.client.get_object(Bucket=self._bucket, Key=self._prefix + key)
            with closing(reply["Body"]) as body:
                if (size := reply["ContentLength"]) > limit:
                    raise Damaged(f"{self.uri}/{key} has {size:,} bytes; the limit is {limit:,}")
                return body.read()

    @_retry
    def read(self, key: str, offset: int, into: Sequence[memoryview]) -> None:
        size = sum(map(len, into))
        with self._errors("read", key):
            reply = self._access.client.get_object(
                Bucket=self._bucket,
                Key=self._prefix + key,
                Range=f"bytes={offset}-{offset + size - 1}",
            )
            with closing(reply["Body"]) as body:
                if reply["ContentLength"] != size:
                    raise Damaged(f"{self.uri}/{key} is cut short")
                for buffer in into:
                    while buffer:
                        # At a premature end of the body, botocore raises.
                        piece = body.read(min(len(buffer), _PIECE))
                        buffer[: len(piece)] = piece
                        buffer = buffer[len(piece) :]

    @_retry
    def exists(self, key: str) -> bool:
        try:
            with self._errors("read", key):
                self._access.client.head_object(Bucket=self._bucket, Key=self._prefix + key)
        except Missing:
            return False
        return True

    def entries(self, folder: str) -> Iterator[tuple[str, int]]:
        token = None
        while True:
            entries, token = self._page(folder, token)
            yield from entries
            if token is None:
                return

    def delete(self, keys: Collection[str]) -> None:
        # One by one: stores disagree on the checksum that a batch delete must carry.
        if len(keys) == 1:
            self._delete(*keys)
            return
        with ThreadPoolExecutor(self.readers) as pool:
            list(pool.map(self._delete, keys))

    @_retry
    def _delete(self, key: str) -> None:
        with self._errors("delete", key):
            self._access.client.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    @_retry
    def _page(self, folder: str, token: str | None) -> tuple[Sequence[tuple[str, int]], str | None]:
        onward: dict[str, Any] = {"ContinuationToken": token} if token else {}
        with self._errors("list", folder):
            page = self._access.client.list_objects_v2(
                Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/", Delimiter="/", **onward
            )
            more, token = page.get("IsTruncated"), page.get("NextContinuationToken")
            # boto3 takes any reply with status 200, even a sign-in page, for an empty listing.
            if more is None or (more and not token):
                raise ValueError("the reply is not a whole S3 listing; check the endpoint")
            items = page.get("Contents", ())
            entries = [(item["Key"].removeprefix(self._prefix), item["Size"]) for item in items]
            return entries, token if more else None

    @contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except DeltaDeckError:
            raise
        except Exception as error:  # boto3 lets out what its parsers and credential sources raise.
            # With no cause attached, since that may quote credentials.
            raise self._explain(error, verb, key) from None

    def _explain(self, error: Exception, verb: str, key: str) -> DeltaDeckError:
        reason, passing = str(error), isinstance(error, _BROKEN_BODY)
        refused = isinstance(error, exceptions.NoCredentialsError)
        if isinstance(error, exceptions.ClientError):
            code = _code(error)
            # A bare 404 may be a gateway's. Only the reply to a HEAD cannot say more.
            if (error.operation_name, code) in (("GetObject", "NoSuchKey"), ("HeadObject", "404")):
                return Missing(self.uri, key)
            if code == "InvalidRange":
                return Damaged(f"{self.uri}/{key} is cut short")
            message = _HINTS.get(code) or error.response.get("Error", {}).get("Message")
            reason, passing = f"{message} ({code})", code == "ConditionalRequestConflict"
            refused = error.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 401, 403)
        text = f"cannot {verb} {self.uri}/{key}: {self._access.redact(reason)}"
        renewed = refused and self._access.renew()
        return _Interrupted(text) if passing or renewed else StoreError(text)


def _code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")
