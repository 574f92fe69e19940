"""The shipped rules hold through each gateway's example, unchanged, while Redis is away."""

from contextlib import closing

import httpx
import pytest

from harness import topologies
from harness.gateways import gateway
from harness.processes import ROOT
from harness.topologies import Node
from tests.application import Application

MARK = "ratekeeper-degraded"


@pytest.fixture
def redis(stack, tmp_path):
    (node,) = stack.enter_context(topologies.single(tmp_path)).primaries
    return node


@pytest.fixture
def app(stack):
    return stack.enter_context(closing(Application()))


@pytest.fixture
def start(serve, program, stack, tmp_path, redis, app):
    def start(name, rules="shop.yaml", **details):
        service = serve(ROOT / "examples/rules" / rules, redis=redis.url)
        # The descriptor example has its second instance where the others have SPOE.
        second = service.grpc_port if name == "envoy" else service.spoe_port
        ports = {9000: app.server_port, 8080: service.http_port, 8081: service.grpc_port}
        running = gateway(program(name), tmp_path, ports | {8082: second}, **details)
        return stack.enter_context(httpx.Client(base_url=stack.enter_context(running), timeout=30))

    return start


def logins(http):
    """Return the status and the marks of seven logins."""
    replies = [http.get("/login") for _ in range(7)]
    return [(each.status_code, each.headers.get_list(MARK)) for each in replies]


@pytest.mark.parametrize("fault", [Node.kill, Node.pause], ids=["killed", "frozen"])
@pytest.mark.parametrize("name", ["envoy", "nginx", "haproxy", "caddy", "traefik"])
def test_five_logins_a_minute_pass_and_are_marked(start, redis, app, name, fault):
    http = start(name)
    assert MARK not in http.get("/api/items").headers

    # The first login meets a frozen Redis before the breaker opens, under the gateway's deadline.
    fault(redis)
    allowed = 200, [] if name == "traefik" else ["1"]
    assert logins(http) == [allowed] * 5 + [(429, ["1"])] * 2
    assert app.served == 1 + 5


def test_the_descriptor_example_holds_against_a_frozen_redis(start, redis):
    http = start("envoy", "descriptors.yaml", config="envoy-descriptors.yaml")
    redis.pause()

    assert logins(http) == [(200, ["1"])] * 5 + [(429, ["1"])] * 2
