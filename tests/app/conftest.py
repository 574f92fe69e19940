import pytest

from harness import servers


@pytest.fixture(scope="session")
def ratekeeper():
    """These tests are about starting and stopping, so each instance is the installed command."""
    return servers.ratekeeper
