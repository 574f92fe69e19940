"""Lets a page on another origin read a refusal, if the application would let it read an answer.

A refusal never reaches the CORS layer of the application that the middleware wraps. So that layer
alone is shown the request with an empty response, and its headers are copied. No view runs.
"""

import logging
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from copy import copy
from importlib import import_module
from io import BytesIO
from typing import Any, Final

from ratekeeper._layers import django_setting, layers_of, loaded_class
from ratekeeper._web import Headers, Page

log = logging.getLogger("ratekeeper")

_DJANGO_LAYER: Final = "corsheaders.middleware.CorsMiddleware"
_EXPOSED: Final = "Access-Control-Expose-Headers", "Retry-After, RateLimit, RateLimit-Policy"


def for_wsgi(app: Any, environ: dict[str, Any], page: Page) -> Page:
    """Return a refusal's page with the CORS headers of Flask or Django."""
    if "HTTP_ORIGIN" not in environ:
        return page
    found: Headers = []
    with _tolerated():
        kind = loaded_class("flask", "Flask")
        if flask := next((each for each in layers_of(app) if isinstance(each, kind)), None):
            found = _from_flask(flask, environ)
        elif _has_django_layer():
            found = _from_django(import_module("django.core.handlers.wsgi").WSGIRequest(environ))
    asks = "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in environ
    return _readable(page, found, asks and environ["REQUEST_METHOD"] == "OPTIONS")


async def for_asgi(app: Any, scope: MutableMapping[str, Any], page: Page) -> Page:
    """Return a refusal's page with the CORS headers of Starlette or Django."""
    names = {name.lower() for name, _ in scope["headers"]}
    if b"origin" not in names or scope["type"] != "http":
        return page
    found: Headers = []
    with _tolerated():
        if layer := _starlette_layer(app):
            found = await _from_starlette(layer, scope)
        elif _has_django_layer():
            request = import_module("django.core.handlers.asgi").ASGIRequest(scope, BytesIO())
            # The site's own check of an origin may read the database.
            found = await import_module("asgiref.sync").sync_to_async(_from_django)(request)
    asks = b"access-control-request-method" in names
    return _readable(page, found, asks and scope["method"] == "OPTIONS")


def exposing(names: Iterable[str]) -> Headers:
    """Return the header that lets a page read a refusal's wait, unless one of these is it.

    It grants nothing until a CORS layer allows the origin, so that layer need not be found.
    """
    return [] if _EXPOSED[0].lower() in map(str.lower, names) else [_EXPOSED]


def _readable(page: Page, found: Iterable[tuple[str, str]], is_preflight: bool) -> Page:
    status, headers, body = page
    cors = [each for each in found if each[0].lower().startswith(("access-control-", "vary"))]
    if not _allows_origin(cors) or _allows_origin(headers):
        return status, [*headers, *exposing(name for name, _ in headers)], body
    if is_preflight:  # A browser hides a refused preflight, so the request itself is refused.
        return 204, cors, b""
    return status, [*headers, *cors, _EXPOSED], body


def _allows_origin(headers: Headers) -> bool:
    return any(name.lower() == "access-control-allow-origin" for name, _ in headers)


@contextmanager
def _tolerated() -> Iterator[None]:
    """Surround the application's code, which must not turn a refusal into an error."""
    try:
        yield
    except Exception:
        log.debug("the application gave no CORS headers for a refusal", exc_info=True)


def _from_flask(app: Any, environ: dict[str, Any]) -> Headers:
    response = app.response_class(status=429)
    with app.request_context(environ) as context:
        for owner in (*context.request.blueprints, None):
            for function in reversed(app.after_request_funcs.get(owner, ())):
                with _tolerated():  # It may rely on a `before_request` function, and none has run.
                    response = app.ensure_sync(function)(response)
    return list(response.headers)


def _has_django_layer() -> bool:
    return _DJANGO_LAYER in (django_setting("MIDDLEWARE") or ())


def _from_django(request: Any) -> Headers:
    empty = import_module("django.http").HttpResponse()
    layer = import_module("corsheaders.middleware").CorsMiddleware(lambda _: empty)
    return list(layer(request).items())


def _starlette_layer(app: Any) -> Any:
    """Return a CORSMiddleware like the application's, around an empty response."""
    kind = loaded_class("starlette.middleware.cors", "CORSMiddleware")
    for layer in layers_of(app):
        if isinstance(layer, kind):
            twin = copy(layer)
            twin.app = _empty_response
            return twin
        # An application that is wrapped from outside may not have built its layers yet.
        for each in getattr(layer, "user_middleware", ()):
            if isinstance(each.cls, type) and issubclass(each.cls, kind):
                return each.cls(_empty_response, *each.args, **each.kwargs)
    return None


async def _empty_response(scope: Any, receive: Any, send: Any) -> None:
    await send({"type": "http.response.start", "status": 429, "headers": []})


async def _from_starlette(layer: Any, scope: MutableMapping[str, Any]) -> Headers:
    found: Headers = []

    async def note(message: MutableMapping[str, Any]) -> None:
        for name, value in message.get("headers", ()):
            found.append((name.decode("latin-1"), value.decode("latin-1")))

    await layer(scope, None, note)
    return found
