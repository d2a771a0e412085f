"""A real SeaweedFS and a real Azurite on loopback, which `make test-stores` fetches."""

import base64
import hmac
import http.client
import json
import subprocess
from contextlib import closing, contextmanager
from email.utils import formatdate
from pathlib import Path

from tests import minio
from tests.minio import BUCKET, KEYS, free_port, until_up

TOOLS = Path(__file__).parents[2] / ".tools"
ACCOUNT, ACCOUNT_KEY = "testaccount", base64.b64encode(b"the key of this test").decode()


@contextmanager
def _running(command, folder, **variables):
    with (folder / "log").open("w") as log:
        environment = {"HOME": str(folder), **variables}
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield
    finally:
        server.kill()
        server.wait()


@contextmanager
def seaweedfs(folder):
    """Yield the variables that lead to a new SeaweedFS, which has one empty bucket."""
    keys = dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.{port}": free_port() for part in parts for port in ("port", "port.grpc")}
    command = [
        *(TOOLS / "seaweedfs/bin/weed", "server", "-dir=.", "-ip=127.0.0.1", "-s3"),
        *("-master.telemetry=false", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=8"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    settings = {**KEYS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}"}
    with _running(command, folder):
        client = minio.client(settings)
        until_up(client.create_bucket, Bucket=BUCKET)
        until_up(client.put_object, Bucket=BUCKET, Key="ready", Body=b"once it has a volume")
        yield settings
    for port in ports.values():  # It makes these whatever TMPDIR says.
        for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            socket.unlink()


@contextmanager
def azurite(folder):
    """Yield the variables that lead to a new Azurite, which has one empty container."""
    port = free_port()
    command = [
        *(TOOLS / "node/bin/node", TOOLS / "azurite/node_modules/.bin/azurite-blob"),
        *("--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"),
        *("--silent", "--disableTelemetry", "--skipApiVersionCheck"),
    ]
    with _running(command, folder, AZURITE_ACCOUNTS=f"{ACCOUNT}:{ACCOUNT_KEY}"):
        until_up(_create_container, port)
        yield {
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
            "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{ACCOUNT}",
        }


def _create_container(port):
    """obstore cannot, so this one request is signed here, by Azure's Shared Key scheme."""
    path = f"/{ACCOUNT}/{BUCKET}"
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *map(":".join, headers.items())]
    text = "\n".join([*lines, f"/{ACCOUNT}{path}", "restype:container"])
    signature = hmac.digest(base64.b64decode(ACCOUNT_KEY), text.encode(), "sha256")
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
        server.request("PUT", f"{path}?restype=container", headers=headers)
        reply = server.getresponse()
        assert reply.status == 201, reply.read()
