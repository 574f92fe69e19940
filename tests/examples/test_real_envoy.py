"""The configurations in examples/envoy, in a real Envoy."""

import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import grpc
import httpx
import pytest

from harness.gateways import gateway
from harness.processes import ROOT, wait_until
from tests.application import Application
from tests.calls import metric
from tests.docs import code_blocks


@pytest.fixture
def shop(serve, program, stack, tmp_path):
    instances = [serve(ROOT / "examples/rules/descriptors.yaml") for _ in range(2)]
    app = stack.enter_context(closing(Application()))
    ports = {9000: app.server_port, 8081: instances[0].grpc_port, 8082: instances[1].grpc_port}
    url = stack.enter_context(
        gateway(program("envoy"), tmp_path, ports, config="envoy-descriptors.yaml")
    )
    http = stack.enter_context(httpx.Client(base_url=url, timeout=30))
    return SimpleNamespace(http=http, app=app, instances=instances)


def test_five_of_seven_logins_pass_over_two_instances(shop):
    replies = [shop.http.post("/login") for _ in range(7)]

    assert [reply.status_code for reply in replies] == [200] * 5 + [429] * 2
    assert [reply.headers["x-ratelimit-remaining"] for reply in replies] == list("4321000")
    assert replies[0].headers["x-ratelimit-limit"] == '5, 5;w=60;name="login"'
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 60
    assert sorted(metric(each, "requests_total") for each in shop.instances) == [3, 4]


def test_other_spellings_take_the_login_route(shop):
    paths = [b"/login"] * 5 + [
        b"/LOGIN",
        b"//login",
        b"/%6cogin",
        b"/x/..%2Flogin",
        b"/x/%2e%2e/login",
    ]
    urls = [shop.http.base_url.copy_with(raw_path=each) for each in paths]
    replies = [shop.http.post(each, follow_redirects=True) for each in urls]

    assert [each.status_code for each in replies] == [200] * 5 + [429] * 5


def test_a_header_that_is_not_utf8_is_counted_like_any_other(shop):
    replies = [shop.http.get("/", headers={b"x-api-key": key}) for key in (b"\xff", b"\xfe") * 2]

    assert [reply.headers["x-ratelimit-remaining"] for reply in replies] == [
        *("999", "999", "998", "998")
    ]


def test_slots_are_held_until_the_response_ends(shop, db):
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(shop.http.get, "/export?slow") for _ in range(2)]
        wait_until(lambda: len(shop.app.waiting) == 2)
        # Envoy ends the stream of a refused request too, which must free nothing.
        assert [shop.http.get("/export").status_code for _ in range(5)] == [429] * 5
        shop.app.proceed.set()
        assert [each.result().status_code for each in slow] == [200, 200]

    wait_until(lambda: db.dbsize() == 0)
    assert shop.http.get("/export").status_code == 200


def test_a_client_that_hangs_up_frees_its_slot(shop, db):
    with socket.create_connection(("127.0.0.1", shop.http.base_url.port)) as client:
        client.sendall(b"GET /export?slow HTTP/1.1\r\nHost: shop\r\n\r\n")
        wait_until(lambda: shop.app.waiting)
        assert db.dbsize() == 1

    wait_until(lambda: db.dbsize() == 0)


LIMITS = """
domain: shop
limits:
  - {name: fleet, when: {path: /work}, concurrency: 2, reserve: {share: 50%, when: {method: POST}}}
  - {name: tokens, when: {budget: llm}, rate: 1000/d}
  - {name: calls, when: {path: /shop.Orders/*}, rate: 0/d}
"""


@pytest.fixture
def front(serve, program, stack, tmp_path):
    def front(change=lambda text: text):
        app = stack.enter_context(closing(Application()))
        ports = {9000: app.server_port, 8081: serve(LIMITS).grpc_port}
        url = stack.enter_context(gateway(program("envoy"), tmp_path, ports, change))
        return stack.enter_context(httpx.Client(base_url=url, timeout=30)), app

    return front


def test_load_is_shed_with_503_while_critical_requests_get_in(front):
    http, app = front()
    with ThreadPoolExecutor() as pool:
        pool.submit(http.get, "/work?slow")
        wait_until(lambda: app.waiting)
        assert [http.get("/work").status_code, http.post("/work").status_code] == [503, 200]
        app.proceed.set()


def test_a_refused_grpc_caller_gets_resource_exhausted(front):
    http, _ = front()
    with (
        grpc.insecure_channel(f"127.0.0.1:{http.base_url.port}") as channel,
        pytest.raises(grpc.RpcError) as refused,
    ):
        channel.unary_unary("/shop.Orders/Place")(b"", timeout=10)

    assert refused.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_budget_is_looked_at_first_and_charged_when_the_stream_ends(front):
    [block] = [text for text in code_blocks("docs/envoy.md", "yaml") if "ratekeeper.settle" in text]
    policies = textwrap.indent(block, " " * 22)
    http, _ = front(lambda text: text.replace(" " * 22 + "rate_limits:\n", policies))

    def left():
        return http.get("/").headers["ratelimit"].split(";")[1]

    assert http.get("/", headers={"x-answer-cost": "700"}).status_code == 200
    wait_until(lambda: left() == "r=300")
    assert http.get("/", headers={"x-answer-cost": "700"}).status_code == 200
    wait_until(lambda: left() == "r=0")
    assert int(http.get("/").headers["retry-after"]) == pytest.approx(401 * 86.4, abs=30)
