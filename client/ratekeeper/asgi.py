"""Middleware for Starlette, FastAPI and any other ASGI application."""

from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Collection, Iterable, MutableMapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Final

from ratekeeper import _cors
from ratekeeper._async import AsyncClient
from ratekeeper._callbacks import Given, resolved
from ratekeeper._layers import own_prefix
from ratekeeper._passage import PASSAGE, Passage, Passed
from ratekeeper._request_attributes import cap_of, wanted_by
from ratekeeper._responses import COST_HEADER, reporting
from ratekeeper._scope import (
    RawHeaders,
    Scope,
    encoded,
    read_scope,
    with_limit_headers,
)
from ratekeeper._shedder import Priority, Shedder
from ratekeeper._types import Attributes, Decision, RateLimited
from ratekeeper._web import Options, refusal_page

__all__ = ["RateLimitMiddleware", "ReportMiddleware", "Scope", "scope_attributes"]

type _Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
type _Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
type _App = Callable[[Scope, _Receive, _Send], Awaitable[None]]

_COST_HEADER: Final = COST_HEADER.encode()
_ABANDONED: Final = 499  # As in nginx, the client left before there was a response.
_HANDSHAKE_STATUSES: Final = {"websocket.accept": 101, "websocket.close": 403}


def scope_attributes(scope: Scope, headers: Collection[str] | None = None) -> Attributes:
    """Return a request's attributes, for a check that you make yourself.

    They are `client_ip`, `method`, `host`, `path` and each `header:NAME`.

    headers: the names of the only headers to include. By default all are, cookies and credentials
        too.
    """
    return read_scope(scope, wanted_by(None, cap_of(headers)))


class ReportMiddleware:
    """Reports each response for the limiters within it, sets its headers and strips its costs.

    It checks nothing itself. RateLimitMiddleware includes it. The FastAPI dependency adds it when a
    limit first needs it, which is too late for that one response.
    """

    def __init__(self, app: _App) -> None:
        """Wrap an ASGI application, as `app.add_middleware(ReportMiddleware)` does."""
        self.app = app
        """The wrapped application. FastAPI follows this name to see which middleware it has."""

    async def __call__(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan" or PASSAGE in scope:
            return await self.app(scope, receive, send)
        passage = scope[PASSAGE] = Passage()
        # An application that echoes or forwards headers must not turn the user's into its own.
        scope["headers"], _ = _without_costs(scope["headers"])

        async def send_on(message: MutableMapping[str, Any]) -> None:
            if message["type"] != "http.response.body":
                stated: list[str] = []
                status = message.get("status")
                if status or message.get("headers"):
                    headers, stated = _without_costs(message.get("headers") or ())
                    if status:
                        headers = with_limit_headers(headers, passage.decisions)
                    message = {**message, "headers": headers}
                if status := status or _HANDSHAKE_STATUSES.get(message["type"]):
                    # The report goes first, or the caller's next request could beat it.
                    await _report(passage, status, stated)
            await send(message)

        try:
            await self.app(scope, receive, send_on)
        except Exception:
            await _report(passage, 500, [])
            raise
        except CancelledError:
            await _report(passage, _ABANDONED, [])
            raise
        else:
            if not passage.is_reported:  # Django returns no response when its client has left.
                await _report(passage, _ABANDONED, [])
        finally:
            scope.pop(PASSAGE, None)  # An outer layer may run the same scope again.


async def _report(passage: Passage, status: int, stated: list[str]) -> None:
    for client, decision, costs in passage.reports(stated):
        with reporting():
            await client.report(decision, status, costs)


def _without_costs(headers: Iterable[tuple[bytes, bytes]]) -> tuple[RawHeaders, list[str]]:
    """Return the other headers, and the values of Ratekeeper-Cost."""
    others, stated = [], []
    for name, value in headers:
        if name.lower() == _COST_HEADER:
            stated.append(value.decode("latin-1"))
        else:
            others.append((name, value))
    return others, stated


class RateLimitMiddleware:
    """Checks each request against the domain's rules, and reports how its response turned out.

    It answers a refused request itself, and adds the RateLimit headers to the other responses. For
    a limit on a single FastAPI route, use ratekeeper.fastapi.rate_limit.
    """

    def __init__(
        self,
        app: _App,
        client: AsyncClient | None = None,
        *,
        attributes: Callable[[Scope], Given] | None = None,
        headers: Collection[str] | None = None,
        shedder: Shedder | None = None,
        priority: Callable[[Scope], Priority | None] | None = None,
    ) -> None:
        """Wrap an ASGI application.

        client: the AsyncClient that checks each request. Without one, the middleware only sheds
            load.
        attributes: a function of the scope that returns more attributes, such as the user. It may
            be `async def`.
        headers: the names of the only headers that may be sent. By default, those that the rules
            read are sent.
        shedder: drops requests with 503 while this process is overloaded, before they are checked.
        priority: a function of the scope that ranks a request for the shedder. By default, or if it
            returns None, the method makes a request a read or a write.

        Raises ValueError with neither a client nor a shedder, and TypeError for the wrong kind of
        client or function.
        """
        if client is not None and not isinstance(client, AsyncClient):
            raise TypeError("an ASGI application needs an AsyncClient")
        self._app, self._attributes = app, attributes
        self._options = Options(client, headers=headers, shedder=shedder, priority=priority)
        prefix = own_prefix(app)
        self._read = partial(read_scope, own_prefix=prefix) if prefix else read_scope
        # Without a client, the Ratekeeper-Cost header is left for a gateway to read.
        self._serve: _App = ReportMiddleware(self._limit) if client else self._limit

    async def __call__(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        await self._serve(scope, receive, send)

    async def _limit(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        options = self._options
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if (
            options.shedder
            and (shed := options.shed(scope, scope.get("method", "GET"))) is not None
        ):
            return await self._refuse(scope, send, shed)

        slots = None
        if client := options.client:
            passage: Passage = scope[PASSAGE]
            own = await resolved(self._attributes(scope)) if self._attributes else None
            sent, more = passage.rule_check(client, self._read, scope, options.cap, own)
            holding = client._hold(sent, 1, None, None, False, None, more)
            try:
                decision = await holding.__aenter__()
            except RateLimited as refusal:
                passage.decisions.append(refusal.decision)
                return await self._refuse(scope, send, refusal.decision)
            passage.add(Passed(client, decision, True, own))
            if decision._lease:
                slots = holding
            else:
                await holding.__aexit__(None, None, None)
        if not (slots or options.shedder):
            return await self._app(scope, receive, send)

        async with AsyncExitStack() as held:
            if slots:
                held.push_async_exit(slots)
            if options.shedder and scope["type"] == "http":
                held.enter_context(options.shedder.working())
            await self._run_holding(held, scope, receive, send)

    async def _run_holding(
        self, held: AsyncExitStack, scope: Scope, receive: _Receive, send: _Send
    ) -> None:
        """Run the application, and let go as soon as the response ends or the client leaves."""

        async def send_on(message: MutableMapping[str, Any]) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await held.aclose()  # This goes first, or the caller's next request could beat it.
            await send(message)

        async def receive_on() -> MutableMapping[str, Any]:
            message = await receive()
            if message["type"] == "http.disconnect":
                await held.aclose()
            return message

        await self._app(scope, receive_on, send_on)

    async def _refuse(self, scope: Scope, send: _Send, decision: Decision) -> None:
        kind = "http.response"
        if scope["type"] == "websocket":
            kind = "websocket.http.response"
            if kind not in (scope.get("extensions") or ()):
                return await send({"type": "websocket.close", "code": 1008})
        status, headers, body = await _cors.for_asgi(self._app, scope, refusal_page(decision))
        await send({"type": f"{kind}.start", "status": status, "headers": encoded(headers)})
        await send({"type": f"{kind}.body", "body": body})
