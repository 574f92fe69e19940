"""Middleware for Starlette, FastAPI and any other ASGI application."""

from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Collection, Iterable, MutableMapping
from contextlib import AsyncExitStack
from typing import Any, Final, TypeAlias
from urllib.parse import quote

from ratekeeper._async import AsyncClient
from ratekeeper._responses import COST_HEADER, UNREPORTED, costs_in, reporting
from ratekeeper._shedder import Priority, Shedder
from ratekeeper._types import Attributes, Decision, RateLimited
from ratekeeper._web import Options, refusal_page, request_attributes

Scope: TypeAlias = MutableMapping[str, Any]
_Receive: TypeAlias = Callable[[], Awaitable[MutableMapping[str, Any]]]
_Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]
_App: TypeAlias = Callable[[Scope, _Receive, _Send], Awaitable[None]]

_COST_HEADER: Final = COST_HEADER.encode()
_ABANDONED: Final = 499  # As in nginx, the client left before there was a response.
_HANDSHAKE_STATUSES: Final = {"websocket.accept": 101, "websocket.close": 403}


def scope_attributes(scope: Scope, headers: Collection[str] | None = None) -> Attributes:
    """What the middleware sends for a request. Header names are in lower case."""
    target = scope.get("raw_path") or quote(scope["path"], errors="replace").encode()
    if scope.get("query_string"):
        target += b"?" + scope["query_string"]
    fields = [(name.decode("latin-1").lower(), value) for name, value in scope["headers"]]
    peer = scope["client"][0] if scope.get("client") else None
    return request_attributes(peer, scope.get("method", "GET"), target, fields, headers)


class ReportMiddleware:
    """Reports each response for the limiters within it, and strips its Ratekeeper-Cost header.

    It checks nothing itself. RateLimitMiddleware includes it, so add it only to an application that
    has the FastAPI dependency alone.
    """

    def __init__(self, app: _App) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan" or UNREPORTED in scope:
            return await self._app(scope, receive, send)
        unreported: list[tuple[AsyncClient, Decision]] = []
        scope[UNREPORTED] = unreported
        # An application that echoes or forwards headers must not turn the user's into its own.
        scope["headers"], _ = _without_costs(scope["headers"])

        async def report(status: int, stated: list[str]) -> None:
            costs = costs_in(stated) if stated else {}
            while unreported:
                client, decision = unreported.pop()
                with reporting(decision, costs):
                    if decision._ticket:
                        await client.report(decision, status, costs)

        async def send_on(message: MutableMapping[str, Any]) -> None:
            stated: list[str] = []
            if message.get("headers"):
                headers, stated = _without_costs(message["headers"])
                message = {**message, "headers": headers}
            if status := message.get("status") or _HANDSHAKE_STATUSES.get(message["type"]):
                await report(status, stated)  # It goes first, or the next request could beat it.
            await send(message)

        try:
            await self._app(scope, receive, send_on)
        except Exception:
            await report(500, [])
            raise
        except CancelledError:
            await report(_ABANDONED, [])
            raise
        else:  # Django returns without a response when its client has left.
            await report(_ABANDONED, [])
        finally:
            scope.pop(UNREPORTED, None)  # An outer layer may run the same scope again.


def _without_costs(
    headers: Iterable[tuple[bytes, bytes]],
) -> tuple[list[tuple[bytes, bytes]], list[str]]:
    """Return the other headers, and the values of Ratekeeper-Cost."""
    others, stated = [], []
    for name, value in headers:
        if name.lower() == _COST_HEADER:
            stated.append(value.decode("latin-1"))
        else:
            others.append((name, value))
    return others, stated


class RateLimitMiddleware:
    """Checks each request against the domain's rules, and reports how its response turned out."""

    def __init__(
        self,
        app: _App,
        client: AsyncClient | None = None,
        *,
        attributes: Callable[[Scope], Attributes] | None = None,
        headers: Collection[str] | None = None,
        shedder: Shedder | None = None,
        priority: Callable[[Scope], Priority | None] | None = None,
    ) -> None:
        """
        attributes: gives more of them, such as the user.
        headers: the names of those to send. The default is all.
        priority: for the shedder. By default the method makes a request a read or a write.
        """
        if client is not None and not isinstance(client, AsyncClient):
            raise TypeError("an ASGI application needs an AsyncClient")
        self._app = app
        self._options = Options(
            client, attributes=attributes, headers=headers, shedder=shedder, priority=priority
        )
        # Without a client, the Ratekeeper-Cost header is left for a gateway to read.
        self._serve: _App = ReportMiddleware(self._limit) if client else self._limit

    async def __call__(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        await self._serve(scope, receive, send)

    async def _limit(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        options = self._options
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if (shed := options.shed(scope, scope.get("method", "GET"))) is not None:
            return await _refuse(scope, send, shed)

        added: list[tuple[bytes, bytes]] = []
        async with AsyncExitStack() as held:
            if options.client:
                sent = options.attributes(scope, scope_attributes(scope, options.headers))
                try:
                    decision = await held.enter_async_context(options.client.hold(sent))
                except RateLimited as refusal:
                    return await _refuse(scope, send, refusal.decision)
                scope[UNREPORTED].append((options.client, decision))
                added = _encoded(decision.headers().items())
            if options.shedder and scope["type"] == "http":
                held.enter_context(options.shedder.working())

            async def send_on(message: MutableMapping[str, Any]) -> None:
                if message["type"] == "http.response.start":
                    message = {**message, "headers": [*message.get("headers", ()), *added]}
                elif message["type"] == "http.response.body" and not message.get("more_body"):
                    await held.aclose()  # first, or the caller's next request could beat it
                await send(message)

            async def receive_on() -> MutableMapping[str, Any]:
                message = await receive()
                if message["type"] == "http.disconnect":
                    await held.aclose()
                return message

            await self._app(scope, receive_on, send_on)


def _encoded(headers: Collection[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]


async def _refuse(scope: Scope, send: _Send, decision: Decision) -> None:
    kind = "http.response"
    if scope["type"] == "websocket":
        kind = "websocket.http.response"
        if kind not in (scope.get("extensions") or ()):
            return await send({"type": "websocket.close", "code": 1008})
    status, headers, body = refusal_page(decision)
    await send({"type": f"{kind}.start", "status": status, "headers": _encoded(headers)})
    await send({"type": f"{kind}.body", "body": body})
