"""What some buckets demand of each request, as set in the environment."""

import base64
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

from deltadeck import settings
from deltadeck.errors import ConfigError
from deltadeck.store.backends.interface import Bytes

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_CHECKSUMS: dict[str, tuple[str, Callable[[Bytes], bytes]]] = {
    "crc32": ("ChecksumCRC32", lambda data: zlib.crc32(data).to_bytes(4)),
    "sha256": ("ChecksumSHA256", lambda data: hashlib.sha256(data).digest()),
    "md5": ("ContentMD5", lambda data: hashlib.md5(data, usedforsecurity=False).digest()),
}
_ADVICE = {
    r"Content-MD5|x-amz-checksum": f"{settings.S3_CHECKSUM}=md5",
    r"virtual.host|path.?style": f"{settings.S3_ADDRESSING}=virtual",
}


def setting(name: str) -> str | None:
    """Return a variable's value, or None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def _choice(name: str, choices: Collection[str]) -> str | None:
    if (value := setting(name)) is None:
        return None
    for choice in choices:
        if choice.lower() == value.lower():
            return choice
    raise ConfigError(f"{name} is {value!r}; set it to one of {', '.join(choices)}")


@dataclass(frozen=True)
class Options:
    addressing: str | None
    checksum: str | None
    encryption: str | None
    kms_key: str | None
    requester_pays: bool

    @classmethod
    def from_environment(cls) -> Self:
        kms_key = setting(settings.S3_KMS_KEY_ID)
        encryption = _choice(settings.S3_ENCRYPTION, ("AES256", "aws:kms", "aws:kms:dsse"))
        if kms_key and encryption == "AES256":
            raise ConfigError(
                f"{settings.S3_KMS_KEY_ID} is set, but {settings.S3_ENCRYPTION} is AES256, which"
                " takes no key; unset one of them"
            )
        return cls(
            addressing=_choice(settings.S3_ADDRESSING, ("path", "virtual")),
            checksum=_choice(settings.S3_CHECKSUM, _CHECKSUMS),
            encryption=encryption or ("aws:kms" if kms_key else None),
            kms_key=kms_key,
            requester_pays=_choice(settings.S3_REQUESTER_PAYS, _TRUE + _FALSE) in _TRUE,
        )

    def for_request(self) -> dict[str, Any]:
        """Return the arguments that every call of boto3's needs."""
        return {"RequestPayer": "requester"} if self.requester_pays else {}

    def for_upload(self, data: Bytes) -> dict[str, Any]:
        """Return the further arguments of `put_object`."""
        arguments = {"ServerSideEncryption": self.encryption, "SSEKMSKeyId": self.kms_key}
        if self.checksum:
            # Left to boto3, it would follow the body in an encoding that many stores reject.
            name, digest = _CHECKSUMS[self.checksum]
            arguments[name] = base64.b64encode(digest(data)).decode()
            if self.checksum != "md5":
                arguments["ChecksumAlgorithm"] = self.checksum.upper()
        return {name: value for name, value in arguments.items() if value}

    @staticmethod
    def advice(refusal: str) -> str:
        """Name the setting that a store's refusal asks for, as the end of a sentence."""
        wanted = (fix for words, fix in _ADVICE.items() if re.search(words, refusal, re.I))
        return "".join(f"; try {fix}" for fix in wanted)
