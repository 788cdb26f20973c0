import os

import pytest
import tensord
from hypothesis import HealthCheck, settings

settings.register_profile(
    "tensord",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TENSORD_TEST_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("tensord")


@pytest.fixture
def store(monkeypatch):
    """A daemon for this test alone, which is also the one that connect() finds."""
    with tensord.temporary("2GiB") as store:
        monkeypatch.setenv("TENSORD_SOCKET", store.socket)
        yield store


@pytest.fixture(scope="session")
def scratch():
    """One daemon for all the tests that make only unnamed tensors."""
    with tensord.temporary("2GiB") as store:
        yield store
