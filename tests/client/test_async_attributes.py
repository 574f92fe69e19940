"""An `attributes` function that is `async def` is awaited, or refused where nothing can await."""

import asyncio

import httpx
import pytest

from ratekeeper.httpx import AsyncPacedTransport, PacedTransport
from ratekeeper.requests import PacedAdapter
from ratekeeper.testing import Call, FakeAsyncClient, FakeClient


async def user_of(name):
    await asyncio.sleep(0)
    return {"user": name} if name else None


def test_the_async_decorator_awaits_it():
    limiter = FakeAsyncClient()

    @limiter.limit(user_of)
    async def export(name):
        return f"for {name}"

    assert asyncio.run(export("kim")) == "for kim"
    assert limiter.calls == [Call({"user": "kim"})]


@pytest.mark.parametrize(("path", "calls"), [("kim", [Call({"user": "kim"})]), ("", [])])
def test_the_async_transport_awaits_it(path, calls):
    limiter = FakeAsyncClient()
    transport = AsyncPacedTransport(
        limiter,
        attributes=lambda request: user_of(request.url.path[1:]),
        transport=httpx.MockTransport(lambda _: httpx.Response(204)),
    )

    response = asyncio.run(httpx.AsyncClient(transport=transport).get(f"http://maps.test/{path}"))

    assert (response.status_code, limiter.calls) == (204, calls)


@pytest.mark.parametrize("blocking", [FakeClient.limit, PacedTransport, PacedAdapter])
def test_what_blocks_refuses_it_at_once(blocking):
    with pytest.raises(TypeError, match="`attributes` must be a plain function, not `async def`"):
        blocking(FakeClient(), attributes=user_of)
