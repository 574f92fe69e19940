"""ratekeeper.v1, as Connect's JSON on the HTTP port."""

import gzip
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.processes import ROOT, wait_until
from ratekeeper import Client
from tests.calls import check, counters_in
from tests.docs import code_blocks

RULES = """
domain: test
limits:
  - {name: users, when: {user: "*"}, per: user, rate: 2/d}
  - {name: slots, when: {job: "*"}, concurrency: 1000}
  - {name: spend, when: {org: "*"}, per: org, rate: 25.50/d, algorithm: fixed_window,
     counts: usd, decimals: 4}
  - {name: login, when: {login: "*"}, per: login, rate: 1/d, count_on: 401}
"""
JSON = {"Content-Type": "application/json"}
MIB = 1 << 20


def post(service, name, body, headers=JSON, method="POST"):
    content = body if isinstance(body, bytes) else json.dumps(body)
    url = f"{service.http}/ratekeeper.v1.Limiter/{name}"
    return httpx.request(method, url, content=content, headers=headers, timeout=60)


def call(service, name, body, headers=JSON):
    reply = post(service, name, body, headers)
    assert (reply.status_code, reply.headers["content-type"]) == (200, "application/json")
    return reply.json()


def error_in(reply):
    assert reply.headers["content-type"] == "application/json"
    assert reply.headers["trailer-ratekeeper-answered"] == "1"
    return reply.status_code, reply.json()["code"]


def about(**attributes):
    listed = [{"name": name, "value": value} for name, value in attributes.items()]
    return {"domain": "test", "attributes": listed}


def used(service, limit, **attributes):
    limits = call(service, "Usage", about(**attributes))["limits"]
    return next(each["used"] for each in limits if each["name"] == limit)


def test_a_refusal_is_written_out_and_shares_its_count_with_grpc(service):
    first = call(service, "Check", about(user="kim"))
    assert check(service, "user=kim").allowed
    refused = call(service, "Check", about(user="kim"))

    assert (first["allowed"], first["limit"]["remaining"]) == (True, "1")
    assert (refused["allowed"], refused["reason"]) == (False, "RATE")
    assert (refused["limit"]["remaining"], refused["response"]["status"]) == ("0", 429)
    assert int(refused["retryAfterMs"]) == pytest.approx(43_200_000, abs=60_000)


@pytest.mark.parametrize("count", [3, 999])
def test_many_checks_are_answered_in_order(service, count):
    checks = [about(user="kim")] * count + [{"domain": "tset"}]
    *decisions, failed = call(service, "CheckMany", {"checks": checks})["decisions"]

    assert [each["allowed"] for each in decisions] == [True] * 2 + [False] * (count - 2)
    assert failed["error"] == {"code": 5, "message": "no rules have the domain `tset`"}


def test_slots_are_taken_only_by_a_hold(service):
    assert call(service, "Check", about(job="1"))["lease"] == ""
    lease = {"lease": call(service, "Check", about(job="1") | {"hold": True})["lease"]}

    assert used(service, "slots", job="1") == 1
    assert [call(service, name, lease) for name in ("Renew", "Release", "Renew")] == [
        *({"held": True}, {"held": True}, {"held": False})
    ]
    assert used(service, "slots", job="1") == 0


def test_an_estimate_is_settled_once(service):
    decision = call(service, "Check", about(org="a") | {"costs": {"usd": 0.5}, "estimate": True})
    settlement = {"receipt": decision["receipt"], "costs": {"usd": 0.0042}}

    assert decision["limit"]["exactRemaining"] == 25
    assert [call(service, "Settle", settlement)["settled"] for _ in range(2)] == [True, False]
    assert used(service, "spend", org="a") == 0.0042


def test_a_report_counts_once(service):
    report = {"ticket": call(service, "Check", about(login="kim"))["ticket"], "status": 401}

    assert [call(service, "Report", report)["reported"] for _ in range(2)] == [True, False]
    assert call(service, "Check", about(login="kim"))["allowed"] is False


@pytest.mark.parametrize("more", [{"maxDelayMs": 5, "cost": 2}, {"max_delay_ms": "5", "cost": "2"}])
def test_both_spellings_of_names_and_numbers_are_read(service, more):
    assert call(service, "Check", about(user="kim") | more)["limit"]["remaining"] == "0"


def test_a_misspelt_domain_is_not_found(service):
    reply = post(service, "Check", {"domain": "tset"})

    assert error_in(reply) == (404, "not_found")
    assert reply.json()["message"] == "no rules have the domain `tset`"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"domain": "test", "atributes": []}, '"atributes"'),
        ({"domain": "test", "attributes": [{"key": "user"}]}, '"key"'),
        ({"domain": "test", "attributes": [{}] * 999 + [{"vlaue": "kim"}]}, '"vlaue"'),
        ({"domain": "test", "attributes": {"user": "kim"}}, "write attributes as a list"),
        (about(user="kim") | {"costs": {"usd": True}}, "`usd` must be a number, not true"),
        ({"domain": "test", "\ud800": 1}, '"\\ud800"'),
        (about(user=42), "the value of `user`"),
        (about(user="kim") | {"cost": -1}, "cost field"),
        (about(user="kim") | {"cost": 0.5}, "CheckRequest.cost"),
        (about(user="kim") | {"costs": {"usd": "NaN"}}, "the cost `usd`"),
        (about(user="kim") | {"costs": {"usd": None}}, "`usd` must be a number, not null"),
        (about(user="kim") | {"limit": {"rate": "fast"}}, "bad inline limit"),
        (b'{"domain": "a", "domain": "test"}', "`domain` is there twice"),
        (b"[]", "expected an object"),
        (b"", "not a CheckRequest"),
        pytest.param(b"[" * 100_000, "not a CheckRequest", id="deep"),
    ],
)
def test_a_mistake_is_named_and_takes_nothing(service, db, body, named):
    reply = post(service, "Check", body)

    assert error_in(reply) == (400, "invalid_argument")
    assert named in reply.json()["message"]
    assert counters_in(db) == 0


@pytest.mark.parametrize(
    "text", ["\ud800", "a\udfffb", "\0\n", "\U0001f600", "," * 99_999], ids=len
)
def test_any_text_gets_a_verdict_and_the_python_clients_count(service, text):
    body = about(user=text, **{f"query:{text[:9]}": text})
    body["attributes"][0]["rawValue"] = ""
    with Client(service.grpc, domain="test", timeout=10) as client:
        client.check({"user": text})

    assert [call(service, "Check", body)["allowed"] for _ in range(2)] == [True, False]
    assert call(service, "Check", about(user=text + "\ud801"))["allowed"]


def test_bytes_that_are_not_utf8_get_a_verdict(service):
    body = json.dumps(about(user="?")).encode().replace(b"?", b"\xff\xc0\x01")

    assert [call(service, "Check", body)["allowed"] for _ in range(3)] == [True, True, False]


def test_an_oversized_check_is_a_refusal(service):
    long = json.dumps(about(user="x" * MIB)).encode()
    decisions = [
        call(service, "Check", long),
        call(service, "Check", gzip.compress(long), JSON | {"Content-Encoding": "gzip"}),
        call(service, "Check", {"domain": "test", "attributes": [{}] * 4097}),
        call(service, "Check", {"domain": "test", "attributes": [{}] * 200_000}),
    ]

    assert [(each["allowed"], each["reason"]) for each in decisions] == [(False, "TOO_LARGE")] * 4
    assert call(service, "Check", {"domain": "test", "attributes": [{}] * 4096})["allowed"]


@pytest.mark.parametrize("one", [about(user="x" * 2000), {"attributes": [{}] * 100}])
def test_other_oversized_calls_are_errors(service, one):
    reply = post(service, "CheckMany", {"checks": [one] * 1000})

    assert error_in(reply) == (429, "resource_exhausted")


def test_large_calls_leave_no_backlog(service):
    body = about(user="x" * (MIB - 1000)) | {"cost": 0}

    assert all(call(service, "Check", body)["allowed"] for _ in range(18))


def test_a_call_whose_timeout_passes_while_it_is_read_takes_nothing(service):
    body = {"checks": [about(user="kim", **dict.fromkeys("abcdefghijklmnopqrst", ""))] * 1000}
    reply = post(service, "CheckMany", body, JSON | {"Connect-Timeout-Ms": "1"})

    assert error_in(reply) == (504, "deadline_exceeded")
    assert used(service, "users", user="kim") == 0


@pytest.mark.parametrize(
    "headers",
    [
        {"content-type": "Application/JSON; charset=utf-8"},
        JSON | {"Connect-Protocol-Version": "1", "Connect-Timeout-Ms": "9999999999"},
        JSON | {"Content-Encoding": "identity", "Accept-Encoding": "br"},
        JSON | {"Content-Encoding": "gzip"},
    ],
)
def test_the_protocols_headers_are_understood(service, headers):
    body = json.dumps(about(user="kim")).encode()
    body = gzip.compress(body) if "gzip" in headers.values() else body

    assert call(service, "Check", body, headers)["limit"]["remaining"] == "1"


@pytest.mark.parametrize(
    ("header", "value", "error"),
    [
        ("Content-Type", "application/proto", (415, "unimplemented")),
        ("Content-Encoding", "br", (501, "unimplemented")),
        ("Content-Encoding", "gzip", (400, "invalid_argument")),
        ("Connect-Protocol-Version", "2", (400, "invalid_argument")),
        *[
            ("Connect-Timeout-Ms", each, (400, "invalid_argument"))
            for each in ("0", "-1", "1.5", "", "1" * 11)
        ],
    ],
)
def test_a_bad_header_is_an_error(service, header, value, error):
    assert error_in(post(service, "Check", about(user="kim"), JSON | {header: value})) == error


def test_an_unknown_method_is_unimplemented(service):
    reply = post(service, "check", about())

    assert error_in(reply) == (404, "unimplemented")
    assert "did you mean `Check`?" in reply.json()["message"]


@pytest.mark.parametrize(
    ("method", "content_type", "status"),
    [
        ("POST", None, 415),
        ("POST", "text/plain", 415),
        ("POST", "text/plain; application/json", 415),
        ("POST", "application/x-www-form-urlencoded", 415),
        ("POST", "multipart/form-data", 415),
        ("GET", "application/json", 405),
        ("OPTIONS", None, 405),
    ],
)
def test_a_page_on_another_site_cannot_call(service, method, content_type, status):
    headers = {"Origin": "https://other.test"}
    headers |= {"Content-Type": content_type} if content_type else {}
    reply = post(service, "Check", about(user="kim"), headers, method)

    assert reply.status_code == status
    assert not any(name.startswith("access-control") for name in reply.headers)
    assert used(service, "users", user="kim") == 0


def test_the_token_is_needed(serve):
    service = serve(RULES, "--token", "the-right-token-0123456789")
    right = JSON | {"Authorization": "Bearer the-right-token-0123456789"}

    for headers in JSON, JSON | {"Authorization": "Bearer wrong"}:
        reply = post(service, "Check", about(user="kim"), headers)
        assert error_in(reply) == (401, "unauthenticated")
        assert reply.headers["www-authenticate"] == "Bearer"
    assert call(service, "Check", about(user="kim"), right)["limit"]["remaining"] == "1"


def test_the_timeout_ends_a_wait_for_redis(serve, proxy):
    service = serve(RULES, "--redis-timeout", "100", redis=proxy.url)
    proxy.replies_flow.clear()
    reply = post(service, "Check", about(user="kim"), JSON | {"Connect-Timeout-Ms": "50"})
    proxy.replies_flow.set()

    assert error_in(reply) == (503, "unavailable")


@pytest.mark.parametrize("count", [1, 100], ids=["short reply", "long reply"])
def test_a_caller_who_has_left_gives_its_slots_back(serve, proxy, write, count):
    rules = write(RULES)
    service, other = serve(rules, "--redis-timeout", "100", redis=proxy.url), serve(rules)
    hold = about(job="1") | {"hold": True}
    name, body = ("Check", hold) if count == 1 else ("CheckMany", {"checks": [hold] * count})
    text = json.dumps(body)
    proxy.replies_flow.clear()
    with socket.create_connection(("127.0.0.1", service.http_port), 10) as caller:
        caller.sendall(
            f"POST /ratekeeper.v1.Limiter/{name} HTTP/1.1\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(text)}\r\n\r\n{text}".encode()
        )
        wait_until(lambda: used(other, "slots", job="1") == count)
        caller.shutdown(socket.SHUT_WR)
        assert caller.recv(1) == b""
    proxy.replies_flow.set()

    wait_until(lambda: used(other, "slots", job="1") == 0)


def test_large_and_small_calls_at_once_keep_to_the_limit(service):
    bodies = [about(user="kim", padding="x" * size) for size in (1, 50_000) * 8]
    with ThreadPoolExecutor(8) as pool:
        decisions = list(pool.map(lambda body: call(service, "Check", body), bodies))

    assert sum(each["allowed"] for each in decisions) == 2


def test_the_docs_curl_example_gets_the_reply_shown(serve, program):
    program("curl")
    service = serve(ROOT / "examples/rules/shop.yaml")
    command = code_blocks("docs/api.md", "sh")[0].replace("http://127.0.0.1:8080", service.http)
    printed = subprocess.run(["sh", "-c", command], capture_output=True, check=True).stdout

    assert json.loads(printed) == json.loads(code_blocks("docs/api.md", "json")[0])
