"""`spec.storage`: where a resource's checkpoints go, and how that store is reached."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from deltadeck_operator.api.fields import Model, Name, rules, text

_BUCKET = r"(s3|gs|az)://[a-zA-Z0-9][-a-zA-Z0-9._]*(/.*)?"
# No part begins with a dot, so that none is `..`.
_FOLDER = r"[^/.:][^/:]*(/[^/.][^/]*)*/?"
_WRITE_A_URI = 'write "s3://bucket/prefix", "gs://bucket/prefix" or "az://container/prefix"'

_Uri = Annotated[str, text(f"^{_BUCKET}$", f"{_WRITE_A_URI}; for a volume, set claimName", 1024)]
_Endpoint = Annotated[str, text(r"^https?://[^\s/]+\S*$", 'write a URL, as "http://minio:9000"')]
_Folder = Annotated[
    str, text(f"^{_FOLDER}$", 'write a folder inside the volume, as "runs/a"', 1024)
]
Source = Annotated[
    str, text(f"^({_BUCKET}|{_FOLDER})$", f"{_WRITE_A_URI}, or a folder inside the volume", 1024)
]


def _uri_begins(scheme: str) -> str:
    return f"(has(self.uri) && self.uri.startsWith('{scheme}://'))"


class S3(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.kmsKeyId) || !has(self.encryption) || self.encryption != 'AES256'",
                "kmsKeyId goes with the encryption aws:kms or aws:kms:dsse",
            )
        )
    )

    addressing: Literal["path", "virtual"] | None = None
    """Whether the bucket's name goes in the `path` or, with `virtual`, in the host name."""
    checksum: Literal["crc32", "sha256", "md5"] | None = None
    """The checksum that each upload carries: `crc32`, `sha256` or `md5`. Object Lock needs one."""
    encryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    """The encryption that each upload asks for: `AES256`, `aws:kms` or `aws:kms:dsse`."""
    kms_key_id: Annotated[str, Field(max_length=2048)] | None = None
    """The KMS key to encrypt with. It implies `aws:kms`."""
    requester_pays: bool = False
    """Accepts the charges of a requester-pays bucket."""


class Storage(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "has(self.uri) != has(self.claimName)",
                'set one of uri ("s3://bucket/prefix") and claimName (a PersistentVolumeClaim)',
            ),
            (
                "has(self.uri) || !(has(self.endpoint) || has(self.credentialsSecret))",
                "endpoint and credentialsSecret go with uri; remove them",
            ),
            (
                f"{_uri_begins('s3')} "
                "|| !(has(self.region) || has(self.caConfigMap) || has(self.s3))",
                'region, caConfigMap and s3 go with uri "s3://..."; remove them',
            ),
            (
                f"{_uri_begins('az')} == has(self.account)",
                'an "az://" uri needs account, and no other store takes one',
            ),
            (
                "has(self.claimName) || !has(self.path)",
                "path goes with claimName; put a prefix in uri",
            ),
            ("self == oldSelf", "storage is immutable; create another resource, with initFrom"),
        )
    )

    uri: _Uri | None = None
    """The store, as `s3://bucket/prefix`, `gs://bucket/prefix` or `az://container/prefix`. The
    bucket or container must exist."""
    endpoint: _Endpoint | None = None
    """The URL of the service, if it is not the cloud's own."""
    credentials_secret: Name | None = None
    """A Secret with the store's keys. For S3: `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and,
    optionally, `AWS_SESSION_TOKEN`. For Google: `GOOGLE_SERVICE_ACCOUNT_KEY`. For Azure:
    `AZURE_STORAGE_ACCOUNT_KEY`, or `AZURE_STORAGE_SAS_KEY`, or `AZURE_CLIENT_ID`,
    `AZURE_CLIENT_SECRET` and `AZURE_TENANT_ID`. Without one, the pod's own identity is used."""
    region: Annotated[str, Field(max_length=64)] | None = None
    """An S3 bucket's region."""
    ca_config_map: Name | None = None
    """A ConfigMap whose key `ca.crt` holds the certificate of an S3 endpoint's private CA."""
    s3: S3 | None = None
    """What some S3 services and bucket policies demand."""
    account: Annotated[str, text("^[a-z0-9]{3,24}$", "write a storage account's name")] | None = (
        None
    )
    """The Azure storage account."""
    claim_name: Name | None = None
    """A PersistentVolumeClaim to store in. Pods on several nodes need `ReadWriteMany`."""
    path: _Folder | None = None
    """The folder in that volume. The default is the resource's name."""
