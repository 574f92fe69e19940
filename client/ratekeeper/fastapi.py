"""A FastAPI dependency, for limits on single routes."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack

from fastapi import HTTPException, Response
from fastapi.requests import HTTPConnection

from ratekeeper._async import AsyncClient
from ratekeeper._types import Attributes, Decision, Limit, Policy, RateLimited
from ratekeeper._web import refusal_page
from ratekeeper.asgi import scope_attributes


def rate_limit(
    client: AsyncClient,
    attributes: Callable[[HTTPConnection], Attributes] | None = None,
    *,
    cost: int = 1,
    limit: Limit | None = None,
    headers: Collection[str] | None = None,
    on_failure: Policy | None = None,
) -> Callable[[HTTPConnection, Response], AsyncIterator[Decision]]:
    """For `Depends`. It gives the Decision, and holds any slot until the response has been sent.

    attributes: adds to the request's own. With `limit`, they alone name the bucket; the default
        is then the route and the peer's address.
    """
    if not isinstance(client, AsyncClient):
        raise TypeError("FastAPI needs an AsyncClient")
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
            holding = client.hold(attributes_of(request), cost, limit=limit, on_failure=on_failure)
            try:
                decision = await held.enter_async_context(holding)
            except RateLimited as refusal:
                status, _, body = refusal_page(refusal.decision)
                raise HTTPException(
                    status, body.decode().strip(), refusal.decision.headers()
                ) from None
            response.headers.update(decision.headers())
            yield decision

    return dependency
