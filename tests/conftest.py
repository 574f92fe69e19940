import gc
import textwrap
from contextlib import ExitStack, closing
from functools import cache, partial
from unittest.mock import patch

import docker
import httpx
import pytest
import redis
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from harness import servers
from harness.processes import free_port, wait_until
from harness.proxy import FaultyProxy
from harness.servers import local_redis
from harness.topologies import local_cluster
from tests import fork_server, requirements
from tests.boundaries import DAY, wait_out_the_end_of
from tests.keyspace import WithoutMasks

# Those tests build an image, so they run only when they are named, as by `make containers`.
collect_ignore = ["containers"]


def pytest_collection_finish():
    gc.freeze()  # The collected tests last for the whole run, so scans of them are wasted.


def pytest_terminal_summary(terminalreporter, config):
    requirements.list_skipped(terminalreporter)
    if config.args_source is pytest.Config.ArgsSource.TESTPATHS:
        terminalreporter.line("tests/containers needs a Docker API, and runs by `make containers`")


@pytest.fixture(scope="session", autouse=True)
def one_tls_context():
    """Each new httpx client, as in each `httpx.get`, would spend 30 ms on loading certificates."""
    with patch("httpx._transports.default.create_ssl_context", cache(httpx.create_ssl_context)):
        yield


@pytest.fixture(autouse=True)
def within_one_day():
    """Windows of a day or more, and billing days, all turn at midnight UTC."""
    wait_out_the_end_of(DAY)


def docker_answers():
    try:
        with closing(docker.from_env(timeout=3)) as client:
            return client.ping()
    except docker.errors.DockerException, OSError:
        return False


def redis_answers(url):
    try:
        return redis.Redis.from_url(url).ping()
    except redis.RedisError:
        return False


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """The throwaway Redis: a container where Docker answers, otherwise a local process."""
    if not docker_answers():
        with local_redis(tmp_path_factory.mktemp("redis")) as url:
            yield url
        return
    # This Redis has no password, so only loopback may reach it. Testcontainers would publish its
    # reaper on every address, and the `with` removes the container anyway.
    testcontainers_config.ryuk_disabled = True
    port = free_port()
    container = DockerContainer("redis:7")
    container.ports["6379/tcp"] = ("127.0.0.1", port)
    with container:
        url = f"redis://127.0.0.1:{port}"
        wait_until(lambda: redis_answers(url))
        yield url


@pytest.fixture
def db(redis_url):
    """A client of that Redis, which is now empty."""
    with WithoutMasks.from_url(redis_url, protocol=2) as client:
        client.flushall()
        yield client


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def proxy(redis_url, stack):
    return stack.enter_context(closing(FaultyProxy(redis_url)))


@pytest.fixture
def write(tmp_path):
    def write(text, name="rules.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    return write


@pytest.fixture(scope="session")
def ratekeeper():
    """The harness's `ratekeeper`, which here forks its instances to save time."""
    return partial(servers.ratekeeper, launch=fork_server.launch)


@pytest.fixture
def serve(ratekeeper, db, redis_url, write, tmp_path, stack):
    """Starts an instance, given the text of its rules or their path."""

    def serve(rules, *options, redis=redis_url, **details):
        path = write(rules) if isinstance(rules, str) else rules
        running = ratekeeper(tmp_path, path, "--redis", redis, *options, **details)
        return stack.enter_context(running)

    return serve


@pytest.fixture(scope="session")
def program():
    return requirements.program


@pytest.fixture(scope="module")
def shared_instance(request, ratekeeper, redis_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    rules = request.module.RULES
    if isinstance(rules, str):
        (folder / "rules.yaml").write_text(rules)
        rules = "rules.yaml"
    with ratekeeper(folder, rules, "--redis", redis_url) as service:
        yield service


@pytest.fixture
def service(shared_instance, db):
    """One instance for the whole module, serving its RULES from an empty Redis."""
    return shared_instance


@pytest.fixture(scope="module", params=["single", "cluster"])
def instance_and_nodes(request, ratekeeper, redis_url, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    (folder / "rules.yaml").write_text(request.module.RULES)
    with ExitStack() as stack:
        is_cluster = request.param == "cluster"
        urls = stack.enter_context(local_cluster(folder)) if is_cluster else [redis_url]
        service = stack.enter_context(ratekeeper(folder, "rules.yaml", "--redis", urls[0]))
        yield service, [stack.enter_context(redis.Redis.from_url(url)) for url in urls]


@pytest.fixture
def on_any_topology(instance_and_nodes, db):
    """An instance that serves the module's RULES from an empty Redis, and then from a cluster."""
    service, nodes = instance_and_nodes
    for node in nodes:
        node.flushall()
    httpx.post(f"http://{service.admin}/api/override_list", json={})  # It reads them afresh.
    return service
