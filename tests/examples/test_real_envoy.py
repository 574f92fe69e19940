"""The configurations in examples/envoy, in a real Envoy."""

import base64
import hmac
import json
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
  - {name: tokens, when: {budget: llm}, rate: 1000/d, block_for: 2d}
  - {name: mine, when: {path: /mine}, per: user, rate: 2/d}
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


SETTLE = """\
rate_limits:
  - actions: [{generic_key: {descriptor_key: budget, descriptor_value: llm}}]
    hits_addend: {number: 0}
  - actions:
      - generic_key: {descriptor_key: budget, descriptor_value: llm}
      - generic_key: {descriptor_key: ratekeeper.settle, descriptor_value: "1"}
    hits_addend: {format: "%RESP(x-cost)%"}
    apply_on_stream_done: true
"""
RATE_LIMITS = " " * 22 + "rate_limits:\n"


def test_a_settlement_at_the_end_of_the_stream_is_charged_and_earns_a_ban(front):
    http, _ = front(lambda text: text.replace(RATE_LIMITS, textwrap.indent(SETTLE, " " * 22)))
    replies = [http.get("/", headers={"x-answer-x-cost": "700"}) for _ in range(3)]

    assert [each.status_code for each in replies] == [200, 200, 429]
    assert [each.headers["ratelimit"].split(";")[1] for each in replies] == [
        "r=1000",
        "r=300",
        "r=0",
    ]
    assert int(replies[2].headers["retry-after"]) == pytest.approx(2 * 86400, abs=30)


def in_base64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def bearer(user, key, claim="sub"):
    parts = {"alg": "HS256"}, {"iss": "https://login.example.com", claim: user}
    signed = ".".join(in_base64(json.dumps(each).encode()) for each in parts)
    return f"Bearer {signed}.{in_base64(hmac.digest(key, signed.encode(), 'sha256'))}"


def test_a_verified_claim_chooses_the_bucket(front, write):
    key = b"k" * 32
    keys = write(json.dumps({"keys": [{"kty": "oct", "k": in_base64(key)}]}), "jwks.json")
    [verifier] = [each for each in code_blocks("docs/gateways.md", "yaml") if "jwks" in each]
    [action] = code_blocks("docs/gateway-reference.md", "yaml")
    verifier = verifier.replace("claim_name: sub", "claim_name: uid")  # `sub` cannot be a number.
    limiter = " " * 18 + "- name: envoy.filters.http.ratelimit\n"
    verifier = textwrap.indent(verifier.replace("/etc/envoy/jwks.json", str(keys)), " " * 18)
    http, _ = front(
        lambda text: text.replace(limiter, verifier + limiter).replace(
            RATE_LIMITS, RATE_LIMITS + textwrap.indent(action, " " * 24)
        )
    )

    def status(user, key=key, claim="uid"):
        headers = {"authorization": bearer(user, key, claim), "x-verified-user": "lee"}
        return http.get("/mine?user=another", headers=headers).status_code

    assert [status("kim", b"wrong") for _ in range(3)] == [401] * 3
    assert [status(user) for user in ("kim", "kim", "kim", "lee")] == [200, 200, 429, 200]
    first, second = 9_007_199_254_740, 9_007_199_254_741
    assert [status(user) for user in (first, first, first, second)] == [200, 200, 429, 200]
    # A token without the claim must not let its sender spend Lee's last request.
    assert [status("kim", claim="other"), status("lee"), status("lee")] == [200, 200, 429]
