"""The S3 client and its credentials: renewing them, and keeping them out of messages."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import botocore.session
from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config
from botocore.credentials import RefreshableCredentials
from botocore.loaders import create_loader

from deltadeck import settings
from deltadeck.errors import StoreError
from deltadeck.store.backends.redaction import redact
from deltadeck.store.backends.s3_options import setting

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_RENEWAL_SECONDS = 2.0
_SMALL_BYTES = 64 << 10
_LOADER = create_loader()
"""Shared, since reading S3's description is most of what a new client costs."""


def _config(addressing: str | None) -> Config:
    s3: Any = {"addressing_style": addressing} if addressing else {}
    return Config(
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard", "total_max_attempts": 1},  # `RemoteStore` retries.
        max_pool_connections=64,
        # Our own checksums cover every byte, and some stores reject boto3's.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3=s3 | {"payload_signing_enabled": False},
    )


def _send_at_once(request: AWSPreparedRequest, **_: object) -> None:
    """Send a small body without first asking leave, which takes a round trip.

    Asked about an empty one, MinIO gives its final reply at once. Before 1.43.77, botocore then
    misreads the connection's next reply, and waits out its timeout.
    """
    if "Expect" in request.headers and int(request.headers["Content-Length"]) <= _SMALL_BYTES:
        del request.headers["Expect"]


class Access:
    """Holds a client that has the newest credentials, and knows all that it has used."""

    def __init__(self, uri: str, addressing: str | None) -> None:
        self._config = _config(addressing)
        names = settings.S3_ACCESS_KEY_ID, settings.S3_SECRET_ACCESS_KEY, settings.S3_SESSION_TOKEN
        self._given = [setting(name) for name in names]
        self._secrets = set(self._given)
        self._renewed = -_RENEWAL_SECONDS
        try:
            self._connect()
        except Exception as error:  # A credential source may raise anything, and quote anything.
            raise StoreError(f"cannot open {uri}: {redact(str(error), self._secrets)}") from None

    def renew(self) -> bool:
        """After a refusal, read the credentials again. True if they are new.

        boto3 renews those that state when they expire, but not a file that some tool rewrites.
        """
        now, known = time.monotonic(), len(self._secrets)
        fixed = self._given[0] or isinstance(self._found, RefreshableCredentials)
        if not fixed and now - self._renewed >= _RENEWAL_SECONDS:
            self._renewed = now
            with suppress(Exception):  # The file may be half written; the refusal is reported.
                self._connect()
                self._note_secrets()
        return len(self._secrets) > known

    def redact(self, message: str) -> str:
        """Make a message of the store's or of boto3's fit for a log or a status."""
        with suppress(Exception):  # If they cannot be had, they were not sent.
            self._note_secrets()
        return redact(message, self._secrets.copy())

    def _connect(self) -> None:
        session = botocore.session.Session()
        session.register_component("data_loader", _LOADER)
        key, secret, token = self._given
        client = session.create_client(
            "s3",
            endpoint_url=setting(settings.S3_ENDPOINT),
            region_name=setting(settings.S3_REGION),
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            aws_session_token=token,
            verify=setting(settings.S3_CA_BUNDLE),
            config=self._config,
        )
        client.meta.events.register("before-send.s3.PutObject", _send_at_once)
        self.client = cast("S3Client", client)
        self._found = None if key else session.get_credentials()

    def _note_secrets(self) -> None:
        if self._found:
            self._secrets.update(self._found.get_frozen_credentials())
