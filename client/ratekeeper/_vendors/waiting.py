"""Gives both clients one awaitable form, so that pacing is written once.

The blocking form never suspends, so `finish` can run its coroutines without an event loop.
"""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack
from math import inf
from typing import Any, cast

from ratekeeper._async import AsyncClient
from ratekeeper._sync import Client
from ratekeeper._types import Attributes, Decision, Limits


def finish[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only what blocks."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("a blocking call has tried to wait for an event loop")


class Blocking:
    """Waits by blocking its thread."""

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"blocking calls need a ratekeeper.Client, not {client!r}")
        self.client = client

    async def hold(
        self, slots: AsyncExitStack, attributes: Attributes, limit: Limits | None, max_delay: float
    ) -> Decision:
        return slots.enter_context(self.client.hold(attributes, limit=limit, max_delay=max_delay))

    async def check(self, attributes: Attributes, cost: int, limit: Limits | None) -> Decision:
        return self.client.check(attributes, cost, limit=limit)

    async def pause(self, attributes: Attributes, seconds: float, limit: Limits | None) -> bool:
        return self.client.pause(attributes, seconds, limit=limit)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait_for(self, future: Future[None], seconds: float) -> None:
        wait([future], None if seconds == inf else seconds)


class Awaiting:
    """Waits in an asyncio event loop."""

    def __init__(self, client: AsyncClient) -> None:
        if not isinstance(client, AsyncClient):
            raise TypeError(f"awaited calls need a ratekeeper.AsyncClient, not {client!r}")
        self.client = client

    async def hold(
        self, slots: AsyncExitStack, attributes: Attributes, limit: Limits | None, max_delay: float
    ) -> Decision:
        holding = self.client.hold(attributes, limit=limit, max_delay=max_delay)
        return await slots.enter_async_context(holding)

    async def check(self, attributes: Attributes, cost: int, limit: Limits | None) -> Decision:
        return await self.client.check(attributes, cost, limit=limit)

    async def pause(self, attributes: Attributes, seconds: float, limit: Limits | None) -> bool:
        return await self.client.pause(attributes, seconds, limit=limit)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wait_for(self, future: Future[None], seconds: float) -> None:
        await asyncio.wait(
            [asyncio.wrap_future(future)], timeout=None if seconds == inf else seconds
        )
