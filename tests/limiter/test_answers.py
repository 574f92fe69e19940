"""When an answer is sent, and what happens if nobody hears it."""

import socket

import httpx
import pytest

from harness import wire
from harness.processes import wait_until
from ratekeeper.v1 import undecoded_pb2
from ratekeeper.v1.limiter_pb2 import (
    CheckManyRequest,
    CheckManyResponse,
    SettleRequest,
    SettleResponse,
)
from tests.calls import OK, OVER, api, ask, check, check_many, check_request

RULES = """
domain: test
limits:
  - {name: slots, when: {job: "*"}, per: job, concurrency: 1}
  - {name: api, when: {path: /api}, rate: 100/m}
---
domain: tree
descriptors:
  - {key: a, quota_mode: true, rate_limit: {rate: 1/d}}
  - {key: b, quota_mode: true, rate_limit: {rate: 9/d}}
  - {key: other, rate_limit: {rate: 1/d, response: 503}}
"""


def test_a_spent_quota_does_not_delay_a_request_that_passes(service):
    ask(service, "a=1", domain="tree")
    descriptors = [{"entries": [{"key": key, "value": "1"}]} for key in "ab"]

    # These calls have no deadline, so a delay would last for the quota's day.
    reply = ask(service, "a=1", "b=1", domain="tree", timeout=None)
    assert [reply.overall_code, *(each.code for each in reply.statuses)] == [OK, OVER, OK]
    assert httpx.post(
        f"{service.http}/json", json={"domain": "tree", "descriptors": descriptors}
    ).is_success


@pytest.mark.parametrize("method", ["Check", "CheckMany"])
def test_slots_come_back_if_a_cancel_crosses_the_reply(service, method):
    holds = [check_request(f"job={n}", hold=True) for n in (1, 2)]
    message = holds[0] if method == "Check" else CheckManyRequest(checks=holds)
    call = wire.grpc_call(
        1, wire.grpc_message(message.SerializeToString()), f"/ratekeeper.v1.Limiter/{method}"
    )
    with socket.create_connection(("127.0.0.1", service.grpc_port)) as caller:
        caller.sendall(wire.PREFACE + call)
        wait_until(lambda: not check(service, "job=1", cost=0).allowed)
        caller.sendall(wire.frame(wire.RESET, 0, 1, (8).to_bytes(4)))

        wait_until(lambda: all(check(service, f"job={n}", cost=0).allowed for n in (1, 2)))


def test_the_last_allowed_reply_says_when_the_next_token_comes(service):
    spent = check(service, "path=/api", cost=98)
    headers = {"x-forwarded-for": "192.0.2.1", "x-forwarded-uri": "/api"}
    over_http = httpx.get(f"{service.http}/check/test", headers=headers).headers["ratelimit"]
    to_envoy = ask(service, "path=/api").response_headers_to_add[0].value

    assert (spent.limit.refill_after_ms, spent.limit.reset_after_ms) == (600, 58_800)
    assert ";t=1;" in over_http and ";t=1;" in to_envoy


def test_checks_with_the_same_terms_keep_their_own_callers_and_receipts(service):
    terms = {"limit": {"rate": "3/d"}, "cost": 2}
    users = "user=a", "user=b", "user=a"

    plain = check_many(service, [check_request(each, **terms) for each in users])
    estimated = [check(service, each, estimate=True, **terms) for each in ("user=c", "user=d")]

    assert [each.allowed for each in plain] == [True, True, False]
    for each in estimated:
        settlement = SettleRequest(receipt=each.receipt, cost=0)
        assert api(service, "Settle", settlement, SettleResponse).settled
    assert all(check(service, each, **terms).allowed for each in ("user=c", "user=d"))


def test_a_check_that_cannot_be_decoded_fails_alone(service):
    good = check_request("path=/api").SerializeToString()
    many = undecoded_pb2.CheckManyRequest(checks=[good, b"\x0a\x01\xff", b"\x12", good])

    decisions = api(service, "CheckMany", many, CheckManyResponse).decisions

    assert [each.error.code for each in decisions] == [0, 3, 3, 0]
    assert [each.limit.remaining for each in decisions] == [99, 0, 0, 98]
