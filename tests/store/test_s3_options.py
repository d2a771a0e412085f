"""Buckets that demand more of a request than MinIO does by default."""

from urllib.parse import urlsplit

import pytest

from deltadeck import ConfigError, StoreError
from deltadeck.store.backends.probe import probe
from deltadeck.store.backends.uri import open_store
from tests import minio
from tests.faults import proxy as faults

DENIED = faults.refusing(403, "AccessDenied")


@pytest.mark.parametrize(
    ("variable", "value", "commands", "demanded"),
    [
        ("REQUESTER_PAYS", "True", "GET PUT DELETE", {"x-amz-request-payer": "requester"}),
        ("ENCRYPTION", "aes256", "PUT", {"x-amz-server-side-encryption": "AES256"}),
        (
            "KMS_KEY_ID",
            "alias/runs",
            "PUT",
            {
                "x-amz-server-side-encryption": "aws:kms",
                "x-amz-server-side-encryption-aws-kms-key-id": "alias/runs",
            },
        ),
    ],
)
def test_a_demanded_header_is_sent(s3_uri, proxy, monkeypatch, variable, value, commands, demanded):
    def demand(exchange):
        met = all(exchange.headers[name] == value for name, value in demanded.items())
        (faults.healthy if met or exchange.command not in commands else DENIED)(exchange)

    proxy.fault = demand
    with pytest.raises(StoreError, match="AccessDenied"):
        probe(open_store(s3_uri))
    monkeypatch.setenv(f"DELTADECK_S3_{variable}", value)
    probe(open_store(s3_uri))


@pytest.mark.parametrize(
    ("checksum", "header"),
    [
        ("crc32", "x-amz-checksum-crc32"),
        ("sha256", "x-amz-checksum-sha256"),
        ("md5", "Content-MD5"),
    ],
)
def test_each_upload_carries_a_checksum_that_minio_accepts(
    s3_uri, proxy, monkeypatch, checksum, header
):
    def demand(exchange):
        said = "Content-MD5 OR x-amz-checksum- HTTP header is required"
        met = exchange.command != "PUT" or header in exchange.headers
        (faults.healthy if met else faults.refusing(400, "InvalidRequest", said))(exchange)

    proxy.fault = demand
    with pytest.raises(StoreError, match="try DELTADECK_S3_CHECKSUM=md5"):
        probe(open_store(s3_uri))
    monkeypatch.setenv("DELTADECK_S3_CHECKSUM", checksum)
    probe(open_store(s3_uri))


def test_a_bucket_under_object_lock_passes_the_probe(s3_uri, minio_settings, monkeypatch):
    client = minio.client(minio_settings)
    client.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    client.put_object_lock_configuration(
        Bucket="locked", ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    monkeypatch.setenv("DELTADECK_S3_CHECKSUM", "md5")
    probe(store := open_store("s3://locked/run"))
    assert store.list("catalog") == {"catalog/probe"}


def test_a_custom_endpoint_can_be_addressed_by_virtual_host(s3_uri, proxy, monkeypatch):
    def by_host(exchange):
        url = urlsplit(exchange.path)
        exchange.path = f"/{minio.BUCKET}{url.path}?{url.query}".removesuffix("?")
        (faults.healthy if url.hostname == f"{minio.BUCKET}.s3.localhost" else DENIED)(exchange)

    # As an HTTP proxy, the server gets the requests for a name that nothing has to resolve.
    monkeypatch.setenv("http_proxy", proxy.environment["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://s3.localhost")
    proxy.fault = by_host
    with pytest.raises(StoreError, match="AccessDenied"):
        probe(open_store(s3_uri))
    monkeypatch.setenv("DELTADECK_S3_ADDRESSING", "virtual")
    probe(open_store(s3_uri))


def test_a_policy_that_lists_only_the_prefix_is_enough(s3_uri, proxy):
    def hide_missing_keys(exchange):
        reply = exchange.forward()
        DENIED(exchange) if reply[0] == 404 else exchange.answer(*reply)

    proxy.fault, store = hide_missing_keys, open_store(s3_uri)
    probe(store)
    assert not store.exists("catalog/prob")
    proxy.fault = lambda exchange: (faults.healthy if exchange.is_listing else DENIED)(exchange)
    with pytest.raises(StoreError, match="AccessDenied"):
        store.exists("catalog/probe")


def test_a_store_without_conditional_writes_is_refused_for_that(s3_uri, proxy):
    refuse = faults.refusing(501, "NotImplemented", "A header is not implemented")
    proxy.fault = lambda e: (refuse if "If-None-Match" in e.headers else faults.healthy)(e)
    with pytest.raises(StoreError, match="not implemented; the store must have conditional"):
        probe(open_store(s3_uri))


@pytest.mark.parametrize("variable", ["ADDRESSING", "CHECKSUM", "ENCRYPTION", "REQUESTER_PAYS"])
def test_a_mistyped_option_is_named(s3_uri, monkeypatch, variable):
    monkeypatch.setenv(f"DELTADECK_S3_{variable}", "ture")
    with pytest.raises(ConfigError, match=f"{variable} is 'ture'; set it to one of"):
        open_store(s3_uri)
