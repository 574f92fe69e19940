"""Transports for httpx that keep all your processes within a vendor's limit.

docs/vendors.md and docs/pacing.md are their manual.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Self, Unpack, cast

import httpx

from ratekeeper._async import AsyncClient
from ratekeeper._sync import Client
from ratekeeper._types import Limits
from ratekeeper._vendors.pacer import Exchange, Options, Pacer
from ratekeeper._vendors.waiting import Awaiting, Blocking, finish

__all__ = ["AsyncPacedTransport", "PacedTransport"]


class PacedTransport(httpx.BaseTransport):
    """Sends each call in its turn, and pauses every process when the vendor answers 429.

    Give it to httpx.Client as `transport`. For httpx.AsyncClient, use AsyncPacedTransport.
    """

    def __init__(
        self,
        limiter: Client,
        limit: Limits | None = None,
        *,
        transport: httpx.BaseTransport | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Make a transport. Times are in seconds.

        limiter: the Client through which your processes share their turns.
        limit: what the vendor allows, such as Limit("60/m"), or a list. A plain rate is kept as an
            even pace. By default, the domain's rules apply.
        transport: the one that sends the calls, with your settings for TLS, proxies and pools.
        attributes: whose count it is, as a mapping or a function of the request. If that returns
            None, the call is not paced. The default is the request's host.
        max_wait: how long a call may wait for its turn. By default there is no bound.
        jitter: how much later than its turn a call may reach the vendor. The default is 0.25.
        retries: how often a call is sent again after a pause. The default is 2.
        pause_on: the statuses that pause every process. The default is [429].
        pause_on_retry_after: those that do so only with a Retry-After. The default is [503].
        default_pause: the pause if Retry-After is missing or garbled. The default is 10.
        max_pause: the longest pause. The default is 300.

        Raises TypeError for the wrong kind of client, and ValueError for a number out of range.
        """
        self._pacer = Pacer(Blocking(limiter), limit, **options)
        self._transport = transport or httpx.HTTPTransport()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        """Send a request in its turn, and return the vendor's last response.

        Raises RateLimited if no turn comes within `max_wait`, or if no wait would help.
        """
        return finish(self._pacer.call(_BlockingExchange(request, self._transport)))

    def __enter__(self) -> Self:
        self._transport.__enter__()
        return self

    def close(self) -> None:
        """Close the inner transport. The limiter stays open, since others may share it."""
        self._transport.close()


class AsyncPacedTransport(httpx.AsyncBaseTransport):
    """Sends each call in its turn, and pauses every process when the vendor answers 429.

    Give it to httpx.AsyncClient as `transport`, under asyncio. For httpx.Client, use
    PacedTransport.
    """

    def __init__(
        self,
        limiter: AsyncClient,
        limit: Limits | None = None,
        *,
        transport: httpx.AsyncBaseTransport | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Make a transport. Times are in seconds.

        limiter: the AsyncClient through which your processes share their turns.
        limit: what the vendor allows, such as Limit("60/m"), or a list. A plain rate is kept as an
            even pace. By default, the domain's rules apply.
        transport: the one that sends the calls, with your settings for TLS, proxies and pools.
        attributes: whose count it is, as a mapping or a function of the request. If that returns
            None, the call is not paced. The default is the request's host. The function may be
            `async def`.
        max_wait: how long a call may wait for its turn. By default there is no bound.
        jitter: how much later than its turn a call may reach the vendor. The default is 0.25.
        retries: how often a call is sent again after a pause. The default is 2.
        pause_on: the statuses that pause every process. The default is [429].
        pause_on_retry_after: those that do so only with a Retry-After. The default is [503].
        default_pause: the pause if Retry-After is missing or garbled. The default is 10.
        max_pause: the longest pause. The default is 300.

        Raises TypeError for the wrong kind of client, and ValueError for a number out of range.
        """
        self._pacer = Pacer(Awaiting(limiter), limit, **options)
        self._transport = transport or httpx.AsyncHTTPTransport()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send a request in its turn, and return the vendor's last response.

        Raises RateLimited if no turn comes within `max_wait`, or if no wait would help.
        """
        return await self._pacer.call(_AwaitedExchange(request, self._transport))

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def aclose(self) -> None:
        """Close the inner transport. The limiter stays open, since others may share it."""
        await self._transport.aclose()


@dataclass
class _Exchange(Exchange[httpx.Request, httpx.Response]):
    request: httpx.Request

    def rewind(self) -> bool:
        # Any other stream reads from an iterator or a file, which may now be spent.
        return isinstance(self.request.stream, httpx.ByteStream)

    async def release_after(self, response: httpx.Response, slots: AsyncExitStack) -> None:
        if not response.is_closed:
            response.stream = _HeldStream(response.stream, slots.pop_all())


@dataclass
class _BlockingExchange(_Exchange):
    transport: httpx.BaseTransport

    async def send(self) -> httpx.Response:
        return self.transport.handle_request(self.request)

    async def discard(self, response: httpx.Response) -> None:
        response.close()


@dataclass
class _AwaitedExchange(_Exchange):
    transport: httpx.AsyncBaseTransport

    async def send(self) -> httpx.Response:
        return await self.transport.handle_async_request(self.request)

    async def discard(self, response: httpx.Response) -> None:
        await response.aclose()


class _HeldStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A body that keeps its call's slots until it is closed."""

    def __init__(
        self, stream: httpx.SyncByteStream | httpx.AsyncByteStream, slots: AsyncExitStack
    ) -> None:
        self._stream, self._slots = stream, slots

    def __iter__(self) -> Iterator[bytes]:
        return iter(cast(httpx.SyncByteStream, self._stream))

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(cast(httpx.AsyncByteStream, self._stream))

    def close(self) -> None:
        try:
            cast(httpx.SyncByteStream, self._stream).close()
        finally:
            finish(self._slots.aclose())

    async def aclose(self) -> None:
        async with self._slots:
            await cast(httpx.AsyncByteStream, self._stream).aclose()
