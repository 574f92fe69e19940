"""The files in examples/ keep a spent limit shut in a flood, and when an instance is lost."""

import re
import resource
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import pytest

from harness.gateways import gateway, with_second_instance
from harness.processes import ROOT, wait_until
from ratekeeper import Client
from tests.application import Application
from tests.calls import metric

RULES = """
domain: shop
limits:
  - {name: login, when: {path: /login}, per: client_ip, rate: 5/d}
  - {name: queue, when: {path: /queue}, rate: 1000/s, algorithm: leaky_bucket, burst: 5000}
  - {name: exports, when: {path: /export}, concurrency: 100}
  - {name: probes, when: {path: /livez}, concurrency: 10000}
"""
ALL = ["envoy", "nginx", "haproxy", "caddy", "traefik"]


@pytest.fixture(scope="module", autouse=True)
def many_files():
    """The gateways and the load generator inherit this limit."""
    before = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16_384)), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture
def app(stack):
    return stack.enter_context(closing(Application()))


def ports_of(service, first=8080):
    return {first: service.http_port, first + 1: service.grpc_port, first + 2: service.spoe_port}


@pytest.fixture
def start(program, stack, tmp_path, app):
    """Starts a gateway, and spends the login limit through it."""

    def start(name, ports, *details, **named):
        ports = {9000: app.server_port, **ports}
        url = stack.enter_context(gateway(program(name), tmp_path, ports, *details, **named))
        http = stack.enter_context(httpx.Client(base_url=url, timeout=30))
        assert [http.get("/login").status_code for _ in range(6)] == [200] * 5 + [429]
        return http

    return start


@pytest.fixture
def flood(program):
    def flood(http, path, options):
        """How many replies of each class h2load got, such as {"4xx": 100}."""
        command = [program("h2load"), *options.split(), str(http.base_url.join(path))]
        report = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
        return {kind: int(n) for n, kind in re.findall(r"(\d+) (\dxx)", report) if n != "0"}

    return flood


@pytest.mark.parametrize("name", ALL)
def test_two_thousand_connections_at_once_are_all_refused(start, service, flood, app, name):
    http = start(name, ports_of(service))

    assert flood(http, "/login", "--h1 -n 4000 -c 2000") == {"4xx": 4000}
    assert app.served == 5


def test_four_thousand_streams_through_envoy_are_all_refused(start, service, flood):
    http = start("envoy", ports_of(service))
    before = metric(service, "requests_total")

    assert flood(http, "/login", "-n 8000 -c 40 -m 100") == {"4xx": 8000}
    assert metric(service, "requests_total") == before + 8000


def test_the_descriptor_example_refuses_them_too(start, serve, flood):
    port = serve(ROOT / "examples/rules/descriptors.yaml").grpc_port
    http = start("envoy", {8081: port, 8082: port}, config="envoy-descriptors.yaml")

    assert flood(http, "/login", "-n 8000 -c 40 -m 100") == {"4xx": 8000}


@pytest.mark.parametrize("name", ["envoy", "nginx", "haproxy", "caddy"])
def test_requests_that_wait_in_a_leaky_bucket_open_no_other_limit(start, service, name):
    http = start(name, ports_of(service))
    before = metric(service, "requests_total")
    with ExitStack() as waiting, Client(service.grpc, domain="shop", timeout=10) as limiter:
        callers = [
            waiting.enter_context(socket.create_connection(("127.0.0.1", http.base_url.port)))
            for _ in range(1200)
        ]
        # This cost puts the bucket's next place more than three seconds away.
        assert limiter.check({"path": "/queue"}, cost=3500).allowed
        for each in callers:
            each.sendall(b"GET /queue HTTP/1.1\r\nHost: shop\r\n\r\n")
        wait_until(lambda: metric(service, "requests_total") > before + 1024)

        assert [http.get("/login").status_code for _ in range(5)] == [429] * 5


@pytest.mark.parametrize("name", ["envoy", "haproxy"])
def test_past_its_bound_on_open_requests_a_gateway_refuses_the_end_user(start, service, app, name):
    http = start(name, ports_of(service), lambda text: text.replace("20000", "3"))
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(http.get, "/?slow") for _ in range(3)]
        wait_until(lambda: len(app.waiting) == 3)
        past = http.get("/login")
        app.proceed.set()

    assert [each.result().status_code for each in slow] == [200] * 3
    assert past.status_code == 503


@pytest.mark.parametrize("name", ["envoy", "nginx", "haproxy"])
def test_a_flood_leaks_no_slot(program, stack, tmp_path, service, flood, db, name):
    # Our own /livez stands in for the application, since it keeps up with a flood.
    ports = {**ports_of(service), 9000: service.http_port}
    url = stack.enter_context(gateway(program(name), tmp_path, ports))
    with httpx.Client(base_url=url) as http:
        assert flood(http, "/livez", "--h1 -n 4000 -c 1000") == {"2xx": 4000}

    wait_until(lambda: db.dbsize() == 0)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("name", ["envoy", "nginx", "haproxy", "caddy"])
def test_losing_one_of_two_instances_opens_no_limit_and_leaks_no_slot(
    start, service, serve, stack, app, db, name, fault
):
    lost = serve(RULES)
    stack.callback(lost.process.send_signal, signal.SIGCONT)
    http = start(name, ports_of(lost) | ports_of(service, 8090), with_second_instance)
    with ThreadPoolExecutor(30) as pool:
        exports = [pool.submit(http.get, "/export?slow") for _ in range(6)]
        wait_until(lambda: len(app.waiting) == 6)
        assert metric(lost, "requests_total") > 0

        # All of these are sent before any health check can have noticed.
        lost.process.send_signal(fault)
        app.proceed.set()
        exports += [pool.submit(http.get, "/export") for _ in range(4)]
        logins = [pool.submit(http.get, "/login") for _ in range(20)]

    assert [each.result().status_code for each in logins] == [429] * 20
    assert [each.result().status_code for each in exports] == [200] * 10
    wait_until(lambda: db.dbsize() == 1)  # Only the login limit's counter is left.

    # A frozen instance wakes up to checks that nobody waits for, and must keep no slot for them.
    lost.process.send_signal(signal.SIGCONT)
    lost.process.terminate()
    lost.process.wait()
    assert db.dbsize() == 1
