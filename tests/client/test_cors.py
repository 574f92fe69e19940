"""A page on another origin can read a refusal, if the application allows that origin."""

from functools import partial

import pytest
from fastapi import Depends, FastAPI
from fastapi.middleware.cors import CORSMiddleware
from flask import Flask, g
from flask_cors import CORS
from werkzeug.middleware.proxy_fix import ProxyFix

from ratekeeper import asgi, wsgi
from ratekeeper.fastapi import rate_limit
from tests.client.web import visit, visit_wsgi, web_server

RULES = """
domain: test
limits:
  - {name: closed, when: {path: /}, rate: 0/s}
  - {name: worded, when: {path: /worded}, rate: 0/s, response: {body: Slow down.}}
"""
ORIGIN = "https://page.example"


def assert_readable(send):
    reply = send("GET", headers={"Origin": ORIGIN})
    assert reply.status_code == 429
    assert reply.headers.get_list("access-control-allow-origin") == [ORIGIN]
    assert "Retry-After" in reply.headers["access-control-expose-headers"]

    for headers in {}, {"Origin": "https://other.example"}:
        other = send("GET", headers=headers)
        assert (other.status_code, other.headers.get("access-control-allow-origin")) == (429, None)

    preflight = send("OPTIONS", headers={"Origin": ORIGIN, "Access-Control-Request-Method": "GET"})
    assert preflight.is_success
    assert preflight.headers["access-control-allow-origin"] == ORIGIN


def test_flask(blocking_limiter):
    app, served = Flask(__name__), []
    CORS(app, origins=[ORIGIN], always_send=False)
    app.before_request(lambda: served.append(1))
    app.after_request(lambda response: g.set_by_no_one)
    app.wsgi_app = wsgi.RateLimitMiddleware(ProxyFix(app.wsgi_app), blocking_limiter)

    assert_readable(partial(visit_wsgi, app, "/"))
    assert not served


@pytest.mark.parametrize("place", ["inside", "outside", "wrapped"])
def test_starlette(limiter, place):
    app = FastAPI()
    if place == "inside":
        app.add_middleware(asgi.RateLimitMiddleware, client=limiter)
    app.add_middleware(CORSMiddleware, allow_origins=[ORIGIN])
    if place == "outside":
        app.add_middleware(asgi.RateLimitMiddleware, client=limiter)
    elif place == "wrapped":
        app = asgi.RateLimitMiddleware(app, limiter)

    assert_readable(partial(visit, app, "/"))


@pytest.mark.parametrize("path", ["/", "/worded"])
def test_the_dependency_alone(limiter, path):
    app = FastAPI(dependencies=[Depends(rate_limit(limiter))])
    app.add_middleware(CORSMiddleware, allow_origins=[ORIGIN])
    app.add_api_route(path, lambda: 0)

    assert_readable(partial(visit, app, path))
    assert "access-control-expose-headers" not in visit(app, path).headers


@pytest.mark.parametrize(("server", "kind"), [("gunicorn", "wsgi"), ("uvicorn", "asgi")])
def test_django(service, tmp_path, server, kind):
    app, layer = f"django_app:{kind}_with_rules", "corsheaders.middleware.CorsMiddleware"
    with web_server(tmp_path, server, app, service.grpc, MIDDLEWARE=layer) as http:
        assert_readable(partial(http.request, url="/"))
