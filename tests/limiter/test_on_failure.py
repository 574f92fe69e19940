"""What limits answer when Redis cannot."""

import grpc
import httpx
import pytest

from harness.gateways import gateway
from harness.processes import free_port
from harness.servers import ratekeeper
from ratekeeper import Client
from ratekeeper.v1.limiter_pb2 import Decision
from tests.calls import OK, OVER, ask, check, error_of, metric

RULES = """
domain: shop
limits:
  - {name: allow, when: {path: "*a*"}, rate: 1/d, on_failure: allow}
  - {name: error, when: {path: "*e*"}, rate: 1/d}
  - {name: deny, when: {path: "*d*"}, concurrency: 1, on_failure: deny}
  - {name: shadow, when: {path: "*s*"}, rate: 1/d, on_failure: deny, shadow: true}
---
domain: test
descriptors:
  - {key: a, rate_limit: {unit: day, requests_per_unit: 1, on_failure: allow}}
  - {key: d, rate_limit: {unit: day, requests_per_unit: 1, on_failure: deny}}
"""


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    (folder / "rules.yaml").write_text(RULES)
    nowhere = f"redis://127.0.0.1:{free_port()}"
    with ratekeeper(folder, "rules.yaml", "--redis", nowhere, ready=False) as service:
        yield service


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/a", True),
        ("/s", True),
        ("/as", True),
        ("/e", None),
        ("/ae", None),
        ("/d", False),
        ("/aed", False),
    ],
)
def test_the_strictest_policy_wins_and_the_answer_is_marked(service, path, allowed):
    page = httpx.get(f"{service.http}/check/shop", headers={"x-forwarded-uri": path})
    assert page.status_code == (200 if allowed else 503)
    assert ("ratekeeper-degraded" in page.headers) == (allowed is not None)
    assert ("ratekeeper-unavailable" in page.headers) == (allowed is None)
    if allowed is None:
        for call in ask, check:
            error = error_of(call, service, f"path={path}", domain="shop")
            assert error.code() == grpc.StatusCode.UNAVAILABLE
        return

    reply = ask(service, f"path={path}", domain="shop")
    assert reply.overall_code == (OK if allowed else OVER)
    assert reply.dynamic_metadata["degraded"] is True and "lease" not in reply.dynamic_metadata
    decision = check(service, f"path={path}", domain="shop", hold=True, estimate=True)
    assert (decision.allowed, decision.reason) == (allowed, Decision.UNAVAILABLE)
    opposite = "closed" if allowed else "open"
    with Client(service.grpc, domain="shop", on_failure=opposite, timeout=9) as client:
        decision = client.check({"path": path})
    assert (decision.allowed, decision.degraded) == (allowed, True)
    assert decision.headers() == ({} if allowed else {"Retry-After": "1"})


def test_descriptors_take_a_policy(service):
    before = metric(service, "degraded_total")
    replies = ask(service, "a=1", "x=1"), ask(service, "a=1", "d=1")

    assert [(each.overall_code, len(each.statuses)) for each in replies] == [(OK, 2), (OVER, 2)]
    assert metric(service, "degraded_total") == before + 2


@pytest.mark.parametrize("name", ["envoy", "nginx", "haproxy", "caddy", "traefik"])
def test_a_denial_holds_in_a_gateway_that_fails_open(service, program, tmp_path, name):
    ports = {
        9000: free_port(),
        8080: service.http_port,
        8081: service.grpc_port,
        8082: service.spoe_port,
    }
    with gateway(program(name), tmp_path, ports) as url:
        page = httpx.get(f"{url}/d")

    assert (page.status_code, page.headers["retry-after"]) == (503, "1")
