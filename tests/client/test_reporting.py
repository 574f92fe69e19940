"""The middleware and the FastAPI dependency report each response, under real servers."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from wsgiref.util import setup_testing_defaults

import httpx
import pytest
from fastapi import Depends, FastAPI, Response

from ratekeeper import Client, asgi, wsgi
from ratekeeper.fastapi import rate_limit
from ratekeeper.testing import FakeAsyncClient, FakeClient, Report
from tests.client.web import web_server

RULES = """
domain: test
limits:
  - {name: login, when: {"query:login": "*"}, per: "query:login", rate: 3/d, reset_on: 2xx}
  - {name: errors, per: host, rate: 100/d, count_on: [404, 500]}
  - {name: output, per: host, rate: 1000/d, algorithm: fixed_window, counts: output}
  - {name: usd, per: host, rate: 1/d, algorithm: fixed_window, counts: usd, decimals: 6}
"""
APPS = {
    "asgi": ("uvicorn", "fastapi_app:with_middleware"),
    "dependency": ("uvicorn", "fastapi_app:with_reports"),
    "wsgi": ("gunicorn", "flask_app:app"),
    "django-wsgi": ("gunicorn", "django_app:wsgi_with_rules"),
    "django-asgi": ("uvicorn", "django_app:asgi_with_rules"),
}


@pytest.fixture(scope="module", params=APPS)
def http(request, shared_instance, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    with web_server(folder, *APPS[request.param], shared_instance.grpc) as http:
        yield http


@pytest.fixture
def used(service):
    with Client(service.grpc, domain="test", timeout=10) as limiter:
        yield lambda: tuple(each.used for each in limiter.usage({"host": "127.0.0.1"}))


def get(http, headers=None, **query):
    return http.get("/reply", params=query, headers=headers)


def test_a_status_is_counted_once_and_before_its_response_arrives(http, used):
    for status, errors in (200, 0), (404, 1), (403, 1), ("crash", 2):
        get(http, status=status)
        assert used() == (errors, 0, 0)


def test_a_right_password_clears_the_count_and_parallel_guesses_stop_at_the_limit(http, used):
    assert [get(http, login="kim", status=s).status_code for s in (401, 401, 200)][-1] == 200
    with ThreadPoolExecutor(10) as pool:
        replies = pool.map(lambda _: get(http, login="kim", status=401), range(10))

    assert sorted(each.status_code for each in replies) == [401] * 3 + [429] * 7


def test_the_cost_header_is_counted_and_the_user_neither_sees_nor_sets_it(http, used):
    replies = [
        get(http, status=200, cost="output=312, usd=0.007"),
        get(http, {"Ratekeeper-Cost": "output=500"}, status=200),
        *(get(http, status=404, cost=bad) for bad in ("output=-5", "usd=nan", "312")),
    ]

    assert [each.status_code for each in replies] == [200, 200, 404, 404, 404]
    assert not any("ratekeeper-cost" in each.headers for each in replies)
    assert used() == (3, 312, 0.007)


@pytest.mark.parametrize(
    ("first", "errors"), [({"raised": 1}, 1), ({"status": "crash"}, 1), ({}, 0)], ids=str
)
def test_the_dependency_alone_misses_only_a_first_response_that_is_returned(
    service, used, tmp_path, first, errors
):
    with web_server(tmp_path, "uvicorn", "fastapi_app:with_dependency", service.grpc) as http:
        get(http, **{"status": 404, **first})
        assert used() == (errors, 0, 0)

        reply = get(http, status=404, cost="output=312")
        assert "ratekeeper-cost" not in reply.headers
        assert used() == (errors + 1, 312, 0)
        statuses = [get(http, login="kim", status=s).status_code for s in (401, 200, *[401] * 4)]
        assert statuses == [401, 200, 401, 401, 401, 429]

    assert next(tmp_path.glob("uvicorn-*.log")).read_text().count("has been added") == 1


def test_nested_limiters_share_the_header_and_it_settles_an_estimate():
    outer, inner, app = FakeAsyncClient(), FakeAsyncClient(), FastAPI()
    app.add_middleware(asgi.RateLimitMiddleware, client=outer)

    @app.get("/", dependencies=[Depends(rate_limit(inner, cost={"output": 9}, estimate=True))])
    def page():
        return Response(status_code=201, headers={"Ratekeeper-Cost": "output=3"})

    reply = asyncio.run(httpx.AsyncClient(transport=httpx.ASGITransport(app)).get("http://app/"))
    assert "ratekeeper-cost" not in reply.headers
    for each in outer, inner:
        assert [(told.status, told.costs) for told in each.reports] == [(201, {"output": 3})]
    assert inner.calls[0].settled_cost == {"output": 3}


@pytest.mark.parametrize("ending", ["is cancelled", "returns"])
def test_an_asgi_request_that_ends_without_a_response_is_a_499(ending):
    async def app(scope, receive, send):
        if ending == "is cancelled":
            await asyncio.Event().wait()

    async def main():
        scope = {"type": "http", "path": "/", "headers": []}
        with suppress(TimeoutError):
            await asyncio.wait_for(asgi.RateLimitMiddleware(app, limiter)(scope, None, None), 0.05)

    limiter = FakeAsyncClient()
    asyncio.run(main())

    assert limiter.reports == [Report(limiter.calls[0].attributes, 499)]
    assert limiter.held == 0


@pytest.mark.parametrize("ending", ["changes its status", "raises"])
def test_a_wsgi_response_that_fails_before_its_body_is_a_500(ending):
    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            raise KeyError
        except KeyError:
            if ending == "raises":
                raise
            start_response("500 Internal Server Error", [], sys.exc_info())
        yield b"sorry"

    limiter, environ = FakeClient(), {}
    setup_testing_defaults(environ)
    body = wsgi.RateLimitMiddleware(app, limiter)(environ, lambda *_: None)
    if ending == "raises":
        with pytest.raises(KeyError):
            list(body)
    else:
        assert list(body) == [b"sorry"]
    body.close()

    assert limiter.reports == [Report(limiter.calls[0].attributes, 500)]
    assert limiter.held == 0
