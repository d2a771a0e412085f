"""What all object stores share: the meaning of their replies, and when to ask again."""

import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import tenacity

from deltadeck.errors import DeltaDeckError, StoreError
from deltadeck.log import log
from deltadeck.store.backends.interface import Bytes, CutShort, Full, Missing, Store, TooLarge

_ATTEMPTS, _OUTAGE_SECONDS = 6, 60.0
"""A request that fails for another reason than throttling is given up at the first of these."""
_WARNING_SECONDS = 30.0
_THROTTLED = {
    *("SlowDown", "SlowDownRead", "SlowDownWrite", "RequestLimitExceeded", "ServiceUnavailable"),
    *("Throttling", "ThrottlingException", "TooManyRequests", "ServerBusy", "OperationTimedOut"),
}
_PASSING = {"ConditionalRequestConflict", "RequestTimeout", "IncompleteBody", "BadDigest"}
_HINTS = {
    "NoSuchBucket": "the bucket does not exist",
    "ContainerNotFound": "the container does not exist",
    "InvalidAccessKeyId": "the store does not know the access key",
    "SignatureDoesNotMatch": "the secret key is wrong",
    "AccessDenied": "access is denied to these credentials",
}


class Failure(NamedTuple):
    """A failed request, in terms that do not depend on the client that made it."""

    message: str
    """The store's or the client's own words, which may quote credentials."""
    status: int = 0
    """The reply's HTTP status, or 0 if there was none."""
    code: str = ""
    passing: bool = False
    """True if the client knows that another try may succeed, as after a lost connection."""


class Body(NamedTuple):
    """The bytes of a reply, not yet received."""

    size: int
    readinto: Callable[[memoryview], int]

    def fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self.readinto(buffer)):
                raise ConnectionError("the reply broke off")
            buffer = buffer[count:]

    def read(self) -> bytes:
        self.fill(memoryview(data := bytearray(self.size)))
        return bytes(data)


class _Passing(StoreError):
    """Another try may succeed."""


class _Throttled(_Passing):
    """The store is healthy, and asks for fewer requests."""


class RemoteStore(Store):
    """Every object is written by one PUT, so no multipart upload is ever left behind."""

    readers = 8

    def __init__(self, uri: str, timeout: float) -> None:
        self.uri, self._timeout = uri, timeout
        self._bucket, _, prefix = uri.partition("://")[2].partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._warned = -_WARNING_SECONDS

    def prepare(self) -> None:
        """A bucket has no folders to make, and making the bucket is its owner's choice."""

    def put(self, key: str, data: Bytes) -> None:
        self._request("write", key, partial(self._send, key, data, exclusive=False))

    def create(self, key: str, data: bytes) -> bool:
        def holds_ours() -> bool:
            with self._receive(key, None) as body:
                return body.size == len(data) and body.read() == data

        if self._request("write", key, partial(self._send, key, data, exclusive=True)):
            return True
        try:  # Our own request is refused too, when it is repeated after a lost reply.
            return self._request("read", key, holds_ours)
        except Missing:
            return False

    def get(self, key: str, limit: int) -> bytes:
        def receive() -> bytes:
            with self._receive(key, None) as body:
                if body.size > limit:
                    raise TooLarge(self.uri, key, body.size, limit)
                return body.read()

        return self._request("read", key, receive)

    def read(self, key: str, offset: int, into: Sequence[memoryview]) -> None:
        def receive() -> None:
            with self._receive(key, span) as body:
                if body.size != len(span):
                    raise CutShort(self.uri, key)
                for buffer in into:
                    body.fill(buffer)

        if span := range(offset, offset + sum(map(len, into))):
            self._request("read", key, receive)

    def exists(self, key: str) -> bool:
        # Not by HEAD, whose reply has no body to tell a missing key from a missing bucket or a
        # gateway's 404, or throttling from an outage. Both requests cost the same.
        try:
            self.read(key, 0, [memoryview(bytearray(1))])
        except Missing:
            return False
        except CutShort:
            return True
        return True

    def delete(self, keys: Collection[str]) -> None:
        # One by one: stores disagree on the checksum that a batch delete must carry.
        if len(keys) == 1:
            self._delete(*keys)
            return
        with ThreadPoolExecutor(self.readers) as pool:
            list(pool.map(self._delete, keys))

    @abstractmethod
    def _send(self, key: str, data: Bytes, exclusive: bool) -> bool:
        """Make one PUT. Return False if it is exclusive and the key is taken."""

    @abstractmethod
    def _receive(self, key: str, span: range | None) -> AbstractContextManager[Body]:
        """Make one GET, of a span of bytes or of the whole object."""

    @abstractmethod
    def _remove(self, key: str) -> None:
        """Make one DELETE."""

    @abstractmethod
    def _describe(self, error: Exception) -> Failure:
        """Translate an error of the client's. A refusal also makes it reread its credentials."""

    @abstractmethod
    def _redact(self, message: str) -> str: ...

    def _delete(self, key: str) -> None:
        try:
            self._request("delete", key, partial(self._remove, key))
        except Missing:
            return

    def _request[T](self, verb: str, key: str, request: Callable[[], T]) -> T:
        """Make a request, and repeat it while that may help."""
        outage: list[float] = []

        def attempt() -> T:
            began = time.monotonic()
            try:
                return request()
            except DeltaDeckError:
                raise
            except Exception as error:  # Clients let out what parsers and credential sources raise.
                explained = self._explain(self._describe(error), verb, key)
            if not isinstance(explained, _Throttled):
                outage.append(time.monotonic() - began)
            raise explained  # With no cause attached, since that may quote credentials.

        def give_up(state: tenacity.RetryCallState) -> bool:
            if state.outcome and isinstance(error := state.outcome.exception(), _Throttled):
                self._warn(error, state.attempt_number)
                return (state.seconds_since_start or 0) >= self._timeout
            return len(outage) >= _ATTEMPTS or sum(outage) >= _OUTAGE_SECONDS

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Passing),
            stop=give_up,
            wait=tenacity.wait_random_exponential(0.2, max=min(5, self._timeout / 4 + 0.2)),
            reraise=True,
        )(attempt)

    def _explain(self, failure: Failure, verb: str, key: str) -> DeltaDeckError:
        status, code = failure.status, failure.code
        if code in ("NoSuchKey", "BlobNotFound") and verb in ("read", "delete"):
            return Missing(self.uri, key)
        if status == 416:
            return CutShort(self.uri, key)
        reason = self._redact(failure.message)
        if hint := _HINTS.get(code):
            reason = f"{hint}: {reason}"
        if status:
            reason = f"{reason} ({self._redact(code) or status})"
        text = f"cannot {verb} {self.uri}/{key}: {reason}"
        if status == 507 or code.endswith("QuotaExceeded"):
            return Full(text)
        if status == 429 or code in _THROTTLED:
            return _Throttled(text)
        if failure.passing or code in _PASSING or status in (408, 500, 502, 503, 504):
            return _Passing(text)
        return StoreError(text)

    def _warn(self, error: BaseException, attempts: int) -> None:
        if attempts >= _ATTEMPTS and (now := time.monotonic()) - self._warned >= _WARNING_SECONDS:
            self._warned = now
            log.warning("the store is throttling requests, so this takes longer: %s", error)
