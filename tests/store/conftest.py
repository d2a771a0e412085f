import secrets
from contextlib import closing

import pytest

from tests.faults.proxy import Proxy
from tests.minio import BUCKET
from tests.store import emulators
from tests.store.google import Google


@pytest.fixture(scope="session")
def seaweedfs_settings(tmp_path_factory):
    with emulators.seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as variables:
        yield variables


@pytest.fixture(scope="session")
def azurite_settings(tmp_path_factory):
    with emulators.azurite(tmp_path_factory.mktemp("azurite")) as variables:
        yield variables


def _new_uri(scheme, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return f"{scheme}://{BUCKET}/{secrets.token_hex(6)}"


@pytest.fixture
def seaweedfs_uri(seaweedfs_settings, monkeypatch):
    return _new_uri("s3", seaweedfs_settings, monkeypatch)


@pytest.fixture
def azurite_uri(azurite_settings, monkeypatch):
    return _new_uri("az", azurite_settings, monkeypatch)


@pytest.fixture
def google():
    with closing(Google()) as server:
        yield server


@pytest.fixture
def google_uri(google, monkeypatch):
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT")
    return _new_uri("gs", google.environment, monkeypatch)


@pytest.fixture(
    params=[
        *("folder", "s3", "google"),
        *(pytest.param(name, marks=pytest.mark.emulated) for name in ("seaweedfs", "azurite")),
    ]
)
def uri(request):
    """An empty store of each kind."""
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.fixture
def proxy(s3_uri, minio_settings, monkeypatch):
    with closing(Proxy(minio_settings)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.environment["AWS_ENDPOINT_URL"])
        yield server
