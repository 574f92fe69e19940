import asyncio

import pytest

from ratekeeper import RateLimited, Unavailable, Usage
from ratekeeper.testing import Call, FakeAsyncClient, FakeClient, Report


def test_the_double_allows_refuses_fails_and_records():
    limiter = FakeClient(on_failure="closed")
    with limiter.hold({"user": 42}, cost=5, estimate=True) as decision:
        assert (limiter.held, limiter.settle(decision, 2)) == (1, True)
    assert limiter.held == 0

    limiter.refuse(retry_after=1.2)
    assert [limiter.check({}).headers()["Retry-After"] for _ in range(2)] == ["2", "2"]
    limiter.fail()
    assert (limiter.check({}).allowed, limiter.check({}, on_failure="open").degraded) == (
        False,
        True,
    )
    limiter.allow()
    assert limiter.check({})
    assert limiter.calls == [Call({"user": "42"}, 5, 2), *[Call({})] * 5]


def test_the_async_double():
    async def use():
        limiter = FakeAsyncClient()
        assert await limiter.check({"a": "b"})
        limiter.fail()
        assert (await limiter.check({})).degraded
        limiter.refuse()
        with pytest.raises(RateLimited):
            await limiter.wait({}, timeout=1)
        assert len(limiter.calls) == 3

    asyncio.run(use())


def test_the_double_records_named_costs_and_reports_and_shows_usage():
    limiter = FakeClient()
    with limiter.hold({"user": 42}, {"output": 7800, "usd": 0.1}, estimate=True) as decision:
        decision.used_so_far({"output": 360})
    assert limiter.report(limiter.check({}, 0.5), 401, {"input": 3})
    assert limiter.calls == [
        Call({"user": "42"}, {"output": 7800, "usd": 0.1}, {"output": 360}),
        Call({}, 0.5),
    ]
    assert limiter.reports == [Report({}, 401, {"input": 3})]

    limiter.usages = [Usage("monthly", used=3, remaining=7, limit=10, reset_after=60)]
    assert limiter.usage({}) == limiter.usages
    limiter.fail()
    with pytest.raises(Unavailable):
        limiter.usage({})
