"""What each framework adapter adds to a request, beside a plain check."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

import django
from django.conf import settings
from django.http import HttpResponse
from django.test import RequestFactory
from fastapi import Depends, FastAPI
from flask import Flask
from werkzeug.test import create_environ, run_wsgi_app

from bench.rig import Rig, print_table
from ratekeeper import AsyncClient, Client, asgi, wsgi
from ratekeeper.django import ratelimit
from ratekeeper.fastapi import rate_limit

RULES = "domain: bench\nlimits: [{name: each, per: client_ip, rate: 100/d}]"
_addresses = ("10.{}.{}.{}".format(*n.to_bytes(3)) for n in itertools.count())

Call = Callable[[], Awaitable[object]]


def _fastapi(middleware: AsyncClient | None, dependency: AsyncClient | None) -> Call:
    app = FastAPI()

    @app.get("/", dependencies=[Depends(rate_limit(dependency))] if dependency else [])
    async def home() -> None: ...

    if middleware:
        app.add_middleware(asgi.RateLimitMiddleware, client=middleware)

    async def call() -> bool:
        sent: list[Any] = []

        async def send(message: Any) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
        await app({**scope, "client": (next(_addresses), 1)}, asyncio.Queue[Any]().get, send)
        return bool(sent[0]["status"] == 200)

    return call


def _flask(client: Client | None) -> Call:
    flask, environ = Flask(__name__), create_environ()
    flask.get("/")(lambda: "")
    app: Any = wsgi.RateLimitMiddleware(flask, client) if client else flask

    async def call() -> bool:
        return run_wsgi_app(app, {**environ, "REMOTE_ADDR": next(_addresses)}, True)[1] == "200 OK"

    return call


def _django(is_limited: bool) -> Call:
    def home(request: Any) -> HttpResponse:
        return HttpResponse()

    view, requests = (
        ratelimit(key="ip", rate="100/d")(home) if is_limited else home,
        RequestFactory(),
    )

    async def call() -> bool:
        return view(requests.get("/", REMOTE_ADDR=next(_addresses))).status_code == 200

    return call


async def _median_us(call: Call, count: int) -> float:
    times = []
    for _ in range(count):
        began = time.perf_counter()
        if not await call():
            raise AssertionError("a new caller was refused")
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


async def _rows(address: str, count: int) -> list[list[str]]:
    options: Any = {"domain": "bench", "timeout": 5, "on_failure": "closed"}
    blocking, awaited = Client(address, **options), AsyncClient(address, **options)
    settings.configure(RATEKEEPER={"address": address})
    django.setup()
    cases = {
        "ASGI middleware": (_fastapi(None, None), _fastapi(awaited, None)),
        "FastAPI dependency": (_fastapi(None, None), _fastapi(None, awaited)),
        "WSGI middleware": (_flask(None), _flask(blocking)),
        "Django decorator": (_django(False), _django(True)),
    }
    rows = []
    for name, calls in cases.items():
        without, limited = [await _median_us(call, count) for call in calls]
        rows.append([name, f"{without:.0f}", f"{limited:.0f}", f"{limited - without:.0f}"])
    return rows


def run(rig: Rig, calls: int) -> None:
    with rig.ours(RULES) as server:
        rows = asyncio.run(_rows(f"127.0.0.1:{server.port}", calls // 50))
    print_table("Median time of a request, in µs", ["adapter", "without", "with", "added"], rows)
