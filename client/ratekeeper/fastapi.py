"""A FastAPI dependency, for limits on single routes."""

import logging
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack

from fastapi import HTTPException, Response
from fastapi.exceptions import RequestValidationError
from fastapi.requests import HTTPConnection
from starlette.exceptions import HTTPException as StarletteHTTPException

from ratekeeper._async import AsyncClient
from ratekeeper._costs import Cost, amounts_of
from ratekeeper._responses import UNREPORTED, reporting
from ratekeeper._types import Attributes, Decision, Limit, Policy, RateLimited
from ratekeeper._web import refusal_page
from ratekeeper.asgi import scope_attributes

log = logging.getLogger("ratekeeper")


def rate_limit(
    client: AsyncClient,
    attributes: Callable[[HTTPConnection], Attributes] | None = None,
    *,
    cost: Cost = 1,
    estimate: bool = False,
    limit: Limit | None = None,
    headers: Collection[str] | None = None,
    on_failure: Policy | None = None,
) -> Callable[[HTTPConnection, Response], AsyncIterator[Decision]]:
    """For `Depends`. It gives the Decision, and holds any slot until the response has been sent.

    attributes: adds to the request's own. With `limit`, they alone name the bucket; the default
        is then the route and the peer's address.
    estimate: the route replaces the cost through `Decision.used_so_far`.

    FastAPI shows a dependency what a route raises, but not what it returns. To have that reported
    too, add ratekeeper.asgi.ReportMiddleware.
    """
    if not isinstance(client, AsyncClient):
        raise TypeError("FastAPI needs an AsyncClient")
    amounts_of(cost)  # A bad cost then fails at start-up, and not with each request.
    warned: set[str] = set()
    wanted = None if headers is None else {name.lower() for name in headers}

    def attributes_of(request: HTTPConnection) -> Attributes:
        own = attributes(request) if attributes else {}
        if limit is None:
            return {**scope_attributes(request.scope, wanted), **own}
        # Anything else in the request would let a caller pick a fresh bucket.
        route = request.scope["route"]
        peer = request.client.host if request.client else None
        return own if attributes else {"route": f"{route.path} {route.name}", "client_ip": peer}

    async def dependency(request: HTTPConnection, response: Response) -> AsyncIterator[Decision]:
        async with AsyncExitStack() as held:
            holding = client.hold(
                attributes_of(request), cost, limit=limit, estimate=estimate, on_failure=on_failure
            )
            try:
                decision = await held.enter_async_context(holding)
            except RateLimited as refusal:
                status, _, body = refusal_page(refusal.decision)
                raise HTTPException(
                    status, body.decode().strip(), refusal.decision.headers()
                ) from None
            response.headers.update(decision.headers())
            if UNREPORTED in request.scope:
                request.scope[UNREPORTED].append((client, decision))
                yield decision
                return
            try:
                yield decision
            except Exception as error:
                with reporting(decision, {}):
                    await client.report(decision, _status_of(error))
                raise
            # A guess of 200 could clear the count of a wrong password that got a returned 401.
            if decision._ticket and client._knows_rules:
                _warn_once(request.scope["route"].path, warned)

    return dependency


def _status_of(error: Exception) -> int:
    if isinstance(error, StarletteHTTPException):
        return error.status_code
    return 422 if isinstance(error, RequestValidationError) else 500


def _warn_once(route: str, warned: set[str]) -> None:
    if route not in warned:
        warned.add(route)
        log.error(
            "a limit on %s goes by the response, but a FastAPI dependency cannot see a response "
            "that its route returns: the status is not counted, and Ratekeeper-Cost is neither "
            "counted nor removed. Call app.add_middleware(ratekeeper.asgi.ReportMiddleware)",
            route,
        )
