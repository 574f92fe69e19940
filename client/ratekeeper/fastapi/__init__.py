"""A FastAPI dependency, for limits on single routes."""

from collections.abc import AsyncIterator, Callable, Collection

from fastapi import Response
from fastapi.requests import HTTPConnection

from ratekeeper._async import AsyncClient
from ratekeeper._callbacks import Given
from ratekeeper._codec import first_and_others
from ratekeeper._costs import Cost, amounts_of
from ratekeeper._request_attributes import cap_of
from ratekeeper._types import Decision, Limit, Limits, Policy
from ratekeeper.fastapi._dependency import Dependency

__all__ = ["rate_limit"]


def rate_limit(
    client: AsyncClient,
    attributes: Callable[[HTTPConnection], Given] | None = None,
    *,
    cost: Cost = 1,
    estimate: bool = False,
    limit: Limits | None = None,
    headers: Collection[str] | None = None,
    on_failure: Policy | None = None,
) -> Callable[[HTTPConnection, Response], AsyncIterator[Decision]]:
    """Make a function for `Depends`. It gives the Decision, and holds slots through the response.

    A refusal is raised as an HTTPException, with 429 by default. To apply a rule file to every
    route, use ratekeeper.asgi.RateLimitMiddleware instead.

    attributes: a function of the request, plain or `async def`, that adds to the request's own.
        With `limit`, they alone name the bucket, in place of the route and the peer's address.
    cost: a number, or numbers by name for the limits that have `counts`.
    estimate: whether the route replaces the cost, through `Decision.used_so_far`.
    limit: one Limit or a list, used instead of the domain's rules. All of a list are charged, or
        none.
    headers: the names of the only headers that may be sent. By default, those that the rules read
        are sent.
    on_failure: replaces the client's failure policy for this dependency.

    FastAPI shows a dependency what a route raises, but not what it returns. So the first limit that
    goes by the response adds ratekeeper.asgi.ReportMiddleware, which serves from the next request
    on. Add it yourself to have the first response reported too.

    Raises TypeError unless the client is an AsyncClient, and ValueError or TypeError for a bad cost
    or list of limits.
    """
    if not isinstance(client, AsyncClient):
        raise TypeError("FastAPI needs an AsyncClient")
    # A bad cost or list then fails at start-up, and not with each request.
    amounts_of(cost)
    first_and_others({}, limit)
    limits = (limit,) if isinstance(limit, Limit) else tuple(limit or ())
    return Dependency(client, attributes, cost, estimate, limits, cap_of(headers), on_failure)
