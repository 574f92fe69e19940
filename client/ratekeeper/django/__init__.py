"""django-ratelimit's interface, counted by Ratekeeper. docs/frameworks.md lists the differences."""

from collections.abc import Callable
from functools import cache, partial, wraps
from math import ceil
from typing import Any, cast

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.core.signals import setting_changed
from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin

from ratekeeper import AsyncClient, Client, Decision
from ratekeeper._cors import exposing
from ratekeeper._passage import PASSAGE
from ratekeeper.django._arguments import ALL, UNSAFE, Key, Methods, Rate, Rule, imported

__all__ = [
    "ALL",
    "UNSAFE",
    "RatelimitMiddleware",
    "Ratelimited",
    "get_usage",
    "is_ratelimited",
    "ratelimit",
]


class Ratelimited(PermissionDenied):
    """A view's limit has refused the request. Django answers 403 unless this is handled."""

    decision: Decision | None = None
    """The refusal, with its `retry_after` and `headers()`."""


@cache
def _clients() -> tuple[Client, AsyncClient]:
    options: dict[str, Any] = {
        "domain": getattr(settings, "RATELIMIT_CACHE_PREFIX", "") or "django",
        "on_failure": "open" if getattr(settings, "RATELIMIT_FAIL_OPEN", False) else "closed",
        "timeout": 1.0,  # This is generous, since by default a late answer is a refusal.
        **getattr(settings, "RATEKEEPER", {}),
    }
    return Client(**options), AsyncClient(**options)


setting_changed.connect(lambda **_: _clients.cache_clear(), weak=False)


def _check(rule: Rule, request: HttpRequest) -> Decision | None:
    found = rule.resolve(request)
    return _clients()[0].check(found[0], limit=found[1]) if found else None


async def _check_async(rule: Rule, request: HttpRequest) -> Decision | None:
    found = await sync_to_async(rule.resolve)(request) if rule.may_block else rule.resolve(request)
    return await _clients()[1].check(found[0], limit=found[1]) if found else None


def _enforce(decision: Decision | None, request: Any, block: bool) -> None:
    is_limited = decision is not None and not decision.allowed
    request.limited = is_limited or getattr(request, "limited", False)
    if decision is not None and block:
        # Within our ASGI or WSGI middleware, this limit may be the one that its headers show.
        passage = getattr(request, "scope", request.META).get(PASSAGE)
        if passage:
            passage.decisions.append(decision)
    if is_limited and block:
        error = imported(getattr(settings, "RATELIMIT_EXCEPTION_CLASS", Ratelimited))()
        error.decision = decision
        raise error


def _is_async(view: Callable[..., Any]) -> bool:
    # The `dispatch` of an async class-based view is a plain method that returns a coroutine.
    layer: Any = view
    while layer and not getattr(getattr(layer, "__self__", None), "view_is_async", False):
        layer = layer.func if isinstance(layer, partial) else getattr(layer, "__wrapped__", None)
    return bool(layer) or iscoroutinefunction(view)


class _Decorator:
    ALL = ALL
    UNSAFE = UNSAFE

    def __call__[View: Callable[..., Any]](
        self,
        group: str | None = None,
        key: Key = None,
        rate: Rate = None,
        method: Methods = ALL,
        block: bool = True,
    ) -> Callable[[View], View]:
        """Return a decorator that limits a view, plain or async, in fixed windows.

        Every attempt counts, even a refused one. To check within a view, use `is_ratelimited`.

        group: views with the same group, rate and methods share a count. The default is the view's
            dotted name.
        key: whose count it is: "ip", "user", "user_or_ip", "get:NAME", "post:NAME", "header:NAME",
            or a function of (group, request), or its dotted path.
        rate: such as "5/m", "100/5m" or (count, seconds), or a function of (group, request) that
            returns one, or its dotted path. None means no limit.
        method: the HTTP method or methods to count, such as UNSAFE. By default all are counted.
        block: whether a refusal raises Ratelimited. Otherwise it only sets `request.limited`.

        A bad key or rate raises ImproperlyConfigured when a request meets it.
        """

        def decorate(view: View) -> View:
            rule = Rule(group, view, key, rate, method)

            def limited(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
                _enforce(_check(rule, request), request, block)
                return view(request, *args, **kwargs)

            async def limited_async(request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
                _enforce(await _check_async(rule, request), request, block)
                return await view(request, *args, **kwargs)

            return cast(View, wraps(view)(limited_async if _is_async(view) else limited))

        return decorate


ratelimit = _Decorator()
"""Limits a view, as in `@ratelimit(key="ip", rate="5/m")`. It also has ALL and UNSAFE."""


def get_usage(
    request: HttpRequest,
    group: str | None = None,
    fn: Callable[..., Any] | None = None,
    key: Key = None,
    rate: Rate = None,
    method: Methods = ALL,
    increment: bool = False,
) -> dict[str, Any] | None:
    """Return the state of a limit for this request, or None if the limit does not apply.

    The result has `count`, `limit`, `should_limit`, and `time_left` in seconds. It is also None if
    the service is away and RATELIMIT_FAIL_OPEN is set. The call blocks.

    fn: the view whose dotted name is the group, if `group` is not given.
    increment: whether to count this request. By default the call only looks.

    The other arguments are those of `ratelimit`. Raises ImproperlyConfigured for a bad key or rate,
    or with neither `group` nor `fn`.
    """
    found = Rule(group, fn, key, rate, method).resolve(request)
    if found is None:
        return None
    attributes, inline, stated = found
    decision = _clients()[0].check(attributes, int(increment), limit=inline)
    if decision.degraded and decision.allowed and decision.limit is None:
        return None
    limit = decision._rate[0]
    return {
        "count": limit - int(decision.remaining or 0) + (increment and not decision.allowed),
        # A count that the service cannot take is shown as stated, unless an operator has set one.
        "limit": stated if inline.rate.startswith(f"{limit}/") else limit,
        "should_limit": not decision.allowed,
        "time_left": -1 if decision.limit is None else ceil(decision.reset_after),
    }


def is_ratelimited(
    request: HttpRequest,
    group: str | None = None,
    fn: Callable[..., Any] | None = None,
    key: Key = None,
    rate: Rate = None,
    method: Methods = ALL,
    increment: bool = False,
) -> bool:
    """Return whether this request is over a limit, without raising Ratelimited.

    The arguments and errors are those of `get_usage`, which also gives the numbers. The request is
    counted only with increment=True.
    """
    usage = get_usage(request, group, fn, key, rate, method, increment)
    return bool(usage and usage["should_limit"])


for _function in get_usage, is_ratelimited:
    vars(_function).update(ALL=ALL, UNSAFE=UNSAFE)


class RatelimitMiddleware(MiddlewareMixin):
    """Answers a blocked request with the view that RATELIMIT_VIEW names, and adds the headers.

    It checks nothing itself. To apply a rule file, use the middleware of ratekeeper.wsgi or
    ratekeeper.asgi.
    """

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Return RATELIMIT_VIEW's response to a Ratelimited error, and None for any other error.

        Raises ImproperlyConfigured if that setting is missing.
        """
        if not isinstance(error, Ratelimited):
            return None
        if not hasattr(settings, "RATELIMIT_VIEW"):
            raise ImproperlyConfigured("RatelimitMiddleware needs the setting RATELIMIT_VIEW")
        response: HttpResponse = imported(settings.RATELIMIT_VIEW)(request, error)
        if error.decision is not None:
            for name, value in error.decision.headers().items():
                response.setdefault(name, value)
            if "HTTP_ORIGIN" in request.META:
                for name, value in exposing(response.headers):
                    response[name] = value
        return response
