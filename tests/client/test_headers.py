"""The time that `Decision.headers()` reports, for each kind of reply from the service."""

import pytest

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
