"""What `Decision.headers()` says, for each kind of reply from the service."""

import re

import httpx
import pytest

from ratekeeper import Client
from ratekeeper._codec import decision_of
from ratekeeper.v1 import limiter_pb2 as pb


@pytest.mark.parametrize(
    ("reply", "refill_after_ms", "seconds"),
    [
        pytest.param(pb.Decision(allowed=True), 600, 1, id="the next token"),
        pytest.param(pb.Decision(allowed=True), 0, 60, id="a service that does not say"),
        pytest.param(pb.Decision(reason="RATE", retry_after_ms=3000), 600, 3, id="a refusal"),
    ],
)
def test_the_header_says_when_to_come_back(reply, refill_after_ms, seconds):
    state = pb.LimitState(
        name="api",
        count=100,
        period_ms=60_000,
        reset_after_ms=60_000,
        refill_after_ms=refill_after_ms,
    )
    reply.limit.CopyFrom(state)
    assert decision_of(reply).headers()["RateLimit"] == f'"api";r=0;t={seconds};a=0;w={seconds}'


@pytest.mark.parametrize(("shown", "count"), [("all", 3), ("tightest", 1), ("none", 0)])
def test_the_headers_are_those_that_a_gateway_gets(serve, db, clock, stack, shown, count):
    service = serve(f"""
        domain: test
        headers: {shown}
        limits:
          - {{name: daily, rate: 1/d, response: {{headers: {{X-Why: spent}}}}}}
          - {{name: money, rate: 7.5/d, decimals: 2}}
          - {{name: weekly, rate: 5/7d}}
          - {{name: trial, rate: 1/d, shadow: true}}
    """)
    limiter = stack.enter_context(Client(service.grpc, domain="test", timeout=10))
    names = "RateLimit", "RateLimit-Policy", "Retry-After", "X-Why"
    replies = [httpx.get(f"{service.http}/check/test").headers for _ in range(2)]
    allowed, refused = ({name: each[name] for name in names if name in each} for each in replies)
    db.flushall()
    first, second, cached = (limiter.check({}).headers() for _ in range(3))

    def timeless(headers):
        return re.sub(r"(;[tw]=|After': ')\d+", r"\1", str(headers))

    assert first == allowed
    assert first.get("RateLimit", "").count(";r=") == count
    assert timeless(second) == timeless(refused)  # A refusal's times depend on when it came.
    assert cached == second
