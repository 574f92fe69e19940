"""Finds a request's route as its application sees it, and gives it a name for its buckets."""

from collections.abc import Iterable, Iterator
from typing import Any

from fastapi import routing
from starlette.routing import Host, Mount

from ratekeeper._layers import layers_of
from ratekeeper._scope import Scope
from ratekeeper.fastapi._plans import Terms, in_order


def route_of(scope: Scope) -> Any:
    """Return the route with the prefixes and dependencies of the routers that include it.

    Newer versions of FastAPI keep those apart from the route itself.
    """
    route = scope.get("route")
    included = scope.get("fastapi", {}).get("effective_route_context")
    return included if included is not None and included.original_route is route else route


def bucket_name(scope: Scope) -> str:
    """Return the shortest of a route's names that no other route with such a limit has.

    It follows from the routes' declarations alone, so every worker finds the same, and no caller
    can vary it.
    """
    route = route_of(scope)
    if not hasattr(route, "dependant"):
        return ""
    own, rivals = None, []
    for prefix, each in _routes_under("", getattr(scope.get("router"), "routes", ())):
        if each.dependant is route.dependant:
            own = own or _names(prefix, each)
        elif each.name == route.name and _counts_by_route(each):
            rivals.append(_names(prefix, each))
    if own is None:  # Some wrapper hides the route's application, and so perhaps others.
        return _names("", route)[-1]
    taken = {name for names in rivals for name in names}
    return next((name for name in own if name not in taken), own[-1])


def _names(prefix: str, route: Any) -> list[str]:
    """Return ever longer names. Each starts with a path, by which the on-call commands find it."""
    original = getattr(route, "original_route", route)
    declared = original if isinstance(original, routing.APIRoute) else route
    whole = f"{prefix}{route.path} {route.name}"
    with_methods = f"{whole} {','.join(sorted(getattr(route, 'methods', None) or ['WS']))}"
    module = getattr(route.endpoint, "__module__", "")
    return [f"{declared.path} {route.name}", whole, with_methods, f"{with_methods} {module}"]


def _counts_by_route(route: Any) -> bool:
    calls = (each.call for each in in_order(route.dependant, {}))
    return any(isinstance(each, Terms) and each.limits and not each.attributes for each in calls)


def _routes_under(prefix: str, routes: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each route that can have dependencies, after the path or host of its mounts."""
    for route in getattr(routing, "iter_route_contexts", iter)(routes):
        original = getattr(route, "original_route", route)
        if isinstance(original, Mount | Host):
            place = route.path if isinstance(original, Mount) else f"//{original.host}"
            inner = (each.routes for each in layers_of(original.app) if hasattr(each, "routes"))
            yield from _routes_under(prefix + place, next(inner, ()))
        elif getattr(route, "dependant", None):
            yield prefix, route
