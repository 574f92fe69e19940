"""One empty route in each framework: alone, with our adapters, and with the usual libraries.

Each has one limit for each address and its headers on. A request is made in process.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import django
import flask_limiter
import grpc
import slowapi
from django.conf import settings
from django.http import HttpResponse
from django.test import RequestFactory
from django_ratelimit import decorators as django_ratelimit
from fastapi import Depends, FastAPI, Request, Response
from flask import Flask
from flask_limiter.util import get_remote_address as flask_address
from slowapi.util import get_remote_address as starlette_address
from werkzeug.test import create_environ, run_wsgi_app

from harness.wire import CHECK
from ratekeeper import AsyncClient, Client, asgi, wsgi
from ratekeeper.django import ratelimit
from ratekeeper.fastapi import rate_limit
from ratekeeper.shared.wire import field

RATE = "100/day"
_HEADERS = {
    "host": "shop.test",
    "user-agent": "Mozilla/5.0 (X11; Linux x86_64)",
    "accept": "application/json",
    "cookie": "session=0123456789abcdef; theme=dark",
}

type Call = Callable[[str], Awaitable[None]]
"""A call makes a request from an address, and fails unless the limit let it through."""


def _expect(is_right: bool) -> None:
    if not is_right:
        raise AssertionError("a new caller was refused, or got no rate-limit header")


def _bare_check(address: str) -> bytes:
    return field(1, b"bench") + field(2, field(1, b"client_ip") + field(2, address.encode()))


def _expect_allowed(reply: bytes) -> None:
    _expect(reply.startswith(b"\x08\x01"))  # Its first field is `allowed`.


def _asgi_call(app: Any, header: bytes) -> Call:
    fields = [(name.encode(), value.encode()) for name, value in _HEADERS.items()]
    usual = {"type": "http", "method": "GET", "path": "/", "raw_path": b"/", "query_string": b""}
    receive = asyncio.Queue[Any]().get

    async def call(address: str) -> None:
        sent: list[Any] = []

        async def send(message: Any) -> None:
            sent.append(message)

        await app({**usual, "headers": fields, "client": (address, 1)}, receive, send)
        _expect(sent[0]["status"] == 200 and header in dict(sent[0]["headers"]))

    return call


def _fastapi(*dependencies: Any) -> FastAPI:
    app = FastAPI()

    @app.get("/", dependencies=dependencies)
    async def home() -> None: ...

    return app


def fastapi() -> Call:
    return _asgi_call(_fastapi(), b"content-type")


def with_asgi(client: AsyncClient) -> Call:
    app = _fastapi()
    app.add_middleware(asgi.RateLimitMiddleware, client=client)
    return _asgi_call(app, b"ratelimit")


def with_dependency(client: AsyncClient) -> Call:
    return _asgi_call(_fastapi(Depends(rate_limit(client))), b"ratelimit")


def with_bare_aio_call(address: str) -> Call:
    """Make only grpcio's call, with no client and no headers."""
    app = _fastapi()
    check: Any = grpc.aio.insecure_channel(address).unary_unary(CHECK)

    async def limited(scope: Any, receive: Any, send: Any) -> None:
        _expect_allowed(await check(_bare_check(scope["client"][0]), timeout=5))
        await app(scope, receive, send)

    return _asgi_call(limited, b"content-type")


def with_slowapi(redis_url: str) -> Call:
    app = FastAPI()
    limiter = slowapi.Limiter(starlette_address, storage_uri=redis_url, headers_enabled=True)
    app.state.limiter = limiter

    @app.get("/")
    @limiter.limit(RATE)
    async def home(request: Request, response: Response) -> None: ...

    return _asgi_call(app, b"x-ratelimit-remaining")


def _flask() -> Flask:
    app = Flask(__name__)
    app.get("/")(lambda: "")
    return app


def _wsgi_call(app: Any, header: str) -> Call:
    environ = create_environ(headers=_HEADERS)

    async def call(address: str) -> None:
        _, status, headers = run_wsgi_app(app, {**environ, "REMOTE_ADDR": address}, True)
        _expect(status == "200 OK" and header in headers)

    return call


def flask() -> Call:
    return _wsgi_call(_flask(), "Content-Type")


def with_wsgi(client: Client) -> Call:
    return _wsgi_call(wsgi.RateLimitMiddleware(_flask(), client), "RateLimit")


def with_bare_call(address: str) -> Call:
    """Do as `with_bare_aio_call` does, but in Flask."""
    app = _flask()
    check: Any = grpc.insecure_channel(address).unary_unary(CHECK)

    def limited(environ: Any, start_response: Any) -> Any:
        _expect_allowed(check(_bare_check(environ["REMOTE_ADDR"]), timeout=5))
        return app(environ, start_response)

    return _wsgi_call(limited, "Content-Type")


def with_flask_limiter(redis_url: str) -> Call:
    app = _flask()
    flask_limiter.Limiter(
        flask_address, app=app, default_limits=[RATE], storage_uri=redis_url, headers_enabled=True
    )
    return _wsgi_call(app, "X-RateLimit-Remaining")


def django_views(address: str, redis_url: str) -> list[Call]:
    """Return the view alone, with our decorator, and with django-ratelimit's. None has headers."""
    cache = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": redis_url}
    settings.configure(RATEKEEPER={"address": address}, CACHES={"default": cache})
    django.setup()

    def home(request: Any) -> HttpResponse:
        return HttpResponse()

    def call_of(view: Any) -> Call:
        async def call(address: str) -> None:
            _expect(view(requests.get("/", REMOTE_ADDR=address)).status_code == 200)

        return call

    requests = RequestFactory()
    limited = [
        each(key="ip", rate="100/d")(home) for each in (ratelimit, django_ratelimit.ratelimit)
    ]
    return [call_of(view) for view in (home, *limited)]
