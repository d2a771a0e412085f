import pytest


@pytest.fixture
def uri(folder_uri):
    """What a restore decides does not depend on the kind of store."""
    return folder_uri
