"""The container engine and the image, for `make containers`."""

import secrets
from contextlib import closing

import docker
import pytest

from harness.processes import ROOT
from tests.conftest import docker_answers
from tests.containers.running import Containers


def pytest_itemcollected(item):
    """Whichever test comes first also waits for the image to be built."""
    item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def engine():
    if not docker_answers():
        pytest.skip("no Docker API answers, so start Docker or Podman, or set DOCKER_HOST")
    with closing(docker.from_env(timeout=600)) as client:
        yield client


@pytest.fixture(scope="session")
def image(engine):
    """The name of the image, which is kept so that the next build can use its layers."""
    name = "ratekeeper-test:latest"
    # On the host's network, the build reaches packages in whatever way the host does.
    engine.images.build(path=str(ROOT), tag=name, network_mode="host", forcerm=True)
    return name


@pytest.fixture
def containers(engine, stack, tmp_path):
    network = engine.networks.create(f"ratekeeper-test-{secrets.token_hex(4)}", driver="bridge")
    stack.callback(network.remove)
    return Containers(engine, network, tmp_path, stack)
