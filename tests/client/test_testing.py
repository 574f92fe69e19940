import asyncio

import pytest

from ratekeeper import RateLimited
from ratekeeper.testing import Call, FakeAsyncClient, FakeClient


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
