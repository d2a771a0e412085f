"""A real MinIO on loopback, for tests and benchmarks."""

import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import boto3
import tenacity
import trustme
from botocore.config import Config

BUCKET = "checkpoints"
PROGRAM = Path(__file__).parents[1] / ".tools/minio/bin/minio"
KEYS = {"AWS_ACCESS_KEY_ID": "test-access-key", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}
until_up = tenacity.Retrying(
    stop=tenacity.stop_after_delay(60), wait=tenacity.wait_fixed(0.1), reraise=True
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def isolated_environment(environ):
    """`environ` with nothing that could lead to a real account, cluster or metadata service."""
    foreign = ("AWS_", "AZURE_", "GOOGLE_", "DELTADECK_", "KUBERNETES_")
    return {name: value for name, value in environ.items() if not name.startswith(foreign)} | {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_DEFAULT_REGION": "us-east-1",
        # No key at all, so gs:// fails to open before it can look for a metadata server.
        "GOOGLE_SERVICE_ACCOUNT": os.devnull,
        "KUBECONFIG": os.devnull,
    }


def client(settings):
    return boto3.client(
        "s3",
        endpoint_url=settings["AWS_ENDPOINT_URL"],
        aws_access_key_id=settings["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=settings["AWS_SECRET_ACCESS_KEY"],
        verify=settings.get("AWS_CA_BUNDLE"),
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}),
    )


def _certify(folder):
    """Give the server a certificate, and return the path of its authority's."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    (folder / "certs").mkdir()
    certificate.cert_chain_pems[0].write_to_path(folder / "certs/public.crt")
    certificate.private_key_pem.write_to_path(folder / "certs/private.key")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    return str(folder / "authority.pem")


@contextmanager
def running(folder, tls=False):
    """Yields the variables that lead boto3 to a new server, which has one empty bucket."""
    address = f"127.0.0.1:{free_port()}"
    settings = {**KEYS, "AWS_ENDPOINT_URL": f"http{'s' * tls}://{address}"}
    if tls:
        settings["AWS_CA_BUNDLE"] = _certify(folder)
    server = subprocess.Popen(
        [PROGRAM, "server", folder / "data", "--address", address, "--certs-dir", folder / "certs"],
        env={
            "HOME": str(folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        },
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        until_up(client(settings).create_bucket, Bucket=BUCKET)
        yield settings
    finally:
        server.kill()
        server.wait()
