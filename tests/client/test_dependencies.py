"""Several limiters on one request count it once, and show one set of headers."""

import asyncio
from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.responses import PlainTextResponse
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse

from ratekeeper import AsyncClient, ConfigurationError, Decision, Limit, asgi, wsgi
from ratekeeper.django import ratelimit
from ratekeeper.fastapi import rate_limit
from ratekeeper.testing import FakeAsyncClient
from tests.calls import counters_in
from tests.client.web import hello_wsgi, shown, statuses, visit, visit_wsgi

RULES = """
domain: test
limits:
  - {name: four, when: {path: /four}, rate: 4/d}
  - {name: lenient, when: {path: /lenient}, rate: 4/d, refund_on: 429}
  - {name: slot, when: {path: /slot}, concurrency: 1}
  - {name: users, when: {path: /users}, per: user, rate: 2/d}
  - {name: output, when: {path: /chat}, per: host, rate: 1000/y, counts: output}
  - {name: usd, when: {path: /chat}, per: host, rate: 1000/y, counts: usd}
  - name: written
    when: {path: /written}
    rate: 0/s
    response:
      {status: 402, body: '{"pay": 1} ', headers: {Content-Type: application/json, X-Why: plan}}
  - {name: dropped, when: {path: /dropped}, rate: 0/s, response: drop}
  - {name: worded, when: {path: /worded}, rate: 0/s, response: {body: Slow down.}}
  - {name: plain, when: {path: /plain}, rate: 0/s}
"""
SHARED_ERROR = HTTPException(401)


class Teapot(Exception):
    pass


def build(*dependencies, middleware=None, **options):
    app = FastAPI(dependencies=[Depends(each) for each in dependencies])
    app.add_exception_handler(Teapot, lambda request, error: Response(status_code=418))
    if middleware:
        app.add_middleware(middleware, **options)

    @app.get("/{path:path}")
    async def page(how: str = "", number: int = 0):
        if how in ("raises", "custom"):
            raise SHARED_ERROR if how == "raises" else Teapot
        return Response(headers={"Ratekeeper-Cost": "output=30, usd=2"}) if how else "hello"

    return app


def inline(limiter, *rates, **options):
    return rate_limit(limiter, lambda _: {"user": "kim"}, limit=[*map(Limit, rates)], **options)


def used(limiter, rate):
    return asyncio.run(limiter.usage({"user": "kim"}, limit=Limit(rate)))[0].used


async def sign_in(request: Request):
    request.state.user = "kim"


@pytest.mark.parametrize("shape", ["list", "adjacent", "apart", "other cost", "named cost"])
def test_a_refused_request_takes_nothing_from_an_earlier_inline_limit(limiter, db, shape):
    loose, tight = inline(limiter, "5/y"), inline(limiter, "2/y")
    signed_in = rate_limit(limiter, lambda r: {"user": r.state.user}, limit=Limit("2/y"))
    dependencies = {
        "list": [inline(limiter, "5/y", "2/y")],
        "adjacent": [loose, tight],
        "apart": [loose, sign_in, signed_in],
        "other cost": [loose, inline(limiter, "4/y", cost=2)],
        "named cost": [inline(limiter, "5/y", cost={"output": 9}), tight],
    }[shape]

    assert statuses(build(*dependencies), *"//////") == [200] * 2 + [429] * 4
    assert used(limiter, "5/y") == pytest.approx(2, abs=0.01)
    assert counters_in(db) == 2  # No receipt is left.


def test_a_rule_with_refund_on_gets_back_what_a_dependency_refuses(limiter):
    app = build(inline(limiter, "0/s"), middleware=asgi.RateLimitMiddleware, client=limiter)
    assert statuses(app, *["/lenient"] * 3) == [429] * 3
    assert asyncio.run(limiter.check({"path": "/lenient"}, 0)).remaining == 4


def test_an_estimate_is_given_back_when_a_later_dependency_refuses(limiter):
    app = build(rate_limit(limiter, cost={"output": 500}, estimate=True), inline(limiter, "0/s"))
    assert statuses(app, "/chat") == [429]
    assert asyncio.run(limiter.usage({"host": "app", "path": "/chat"}))[0].used == 0


def test_the_limits_of_an_application_its_router_and_its_route_are_one_check():
    limiter = FakeAsyncClient()
    first, second, third, fourth = (inline(limiter, f"{n}/d") for n in range(1, 5))
    app, router = FastAPI(dependencies=[Depends(first)]), APIRouter()

    def nested(decision: Annotated[Decision, Depends(fourth)]):
        return decision.remaining

    @router.get("/", dependencies=[Depends(third), Depends(first)])
    def page(remaining: Annotated[int, Depends(nested)]):
        return remaining

    app.include_router(router, prefix="/a", dependencies=[Depends(second)])
    assert (visit(app, "/a/").text, len(limiter.calls), limiter.held) == ("99", 1, 0)


def test_an_overridden_dependency_is_not_joined(limiter):
    closed = inline(limiter, "0/s")
    app = build(inline(limiter, "5/d"), closed)
    assert statuses(app, "/") == [429]
    app.dependency_overrides[closed] = lambda: None
    assert statuses(app, "/") == [200]
    app.dependency_overrides.clear()
    assert statuses(app, "/") == [429]


def test_different_limits_of_one_name_are_checked_apart(limiter):
    burst = rate_limit(limiter, limit=Limit("5/d", burst=1))
    assert statuses(build(inline(limiter, "5/d"), burst), "/", "/") == [200, 429]


@pytest.mark.parametrize("between", [[], [sign_in]])
def test_an_inline_limit_that_is_stated_twice_counts_once(limiter, between):
    app = build(inline(limiter, "2/d"), *between, inline(limiter, "2/d"))
    assert statuses(app, *"///") == [200, 200, 429]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("between", [[], [sign_in]])
@pytest.mark.parametrize("algorithm", ["", "Token-Bucket"])
def test_different_limits_in_one_bucket_are_a_mistake(limiter, order, between, algorithm):
    limits = [Limit("4/y", name="api"), Limit("100/y", name="api", algorithm=algorithm)][::order]
    first, second = (rate_limit(limiter, lambda _: {"user": 1}, limit=each) for each in limits)
    for app in build(first, *between, second), build(rate_limit(limiter, limit=limits)):
        with pytest.raises(ConfigurationError, match="different inline limits have the name `api`"):
            TestClient(app).get("/")
    assert asyncio.run(limiter.usage({"user": 1}, limit=limits[0]))[0].used == 0


def test_limits_of_one_name_and_two_algorithms_each_count(limiter):
    limits = Limit("100/y", name="api", algorithm="sliding_log"), Limit("4/y", name="api")
    app = build(*[rate_limit(limiter, limit=each) for each in limits])
    assert statuses(app, *"/////") == [200] * 4 + [429]


@pytest.mark.parametrize("costs", [(1, 3), (3, 1), (1, 3, 2), (2, 1, 3), (3, {"output": 9}, 3)])
def test_one_limit_at_several_costs_is_charged_the_largest(limiter, costs):
    app = build(*[inline(limiter, "9/y", cost=each) for each in costs])
    replies = [visit(app) for _ in range(4)]

    assert [each.status_code for each in replies] == [200] * 3 + [429]
    assert [shown(each)[1] for each in replies] == [6, 3, 0, 0]


def test_a_later_refusal_gives_back_no_more_than_was_taken(limiter):
    asyncio.run(limiter.check({"user": "kim"}, 4, limit=Limit("9/y")))
    app = build(inline(limiter, "9/y"), inline(limiter, "9/y", cost=3), inline(limiter, "0/s"))
    assert statuses(app, "/") == [429]
    assert used(limiter, "9/y") == pytest.approx(6, abs=0.01)


def test_an_estimate_that_is_stated_twice_counts_once(limiter):
    first, second = (inline(limiter, "9/y", cost=4, estimate=True) for _ in range(2))
    app = FastAPI(dependencies=[Depends(first), Depends(sign_in)])

    @app.get("/")
    def page(decision: Annotated[Decision, Depends(second)]):
        decision.used_so_far(2)

    assert statuses(app, "/") == [200]
    assert used(limiter, "9/y") == pytest.approx(2, abs=0.01)
    with pytest.raises(ConfigurationError, match="cannot estimate it"):
        TestClient(build(inline(limiter, "9/y"), second)).get("/")


def test_the_rules_and_an_inline_limit_are_one_check(limiter):
    app = build(inline(limiter, "9/y"), rate_limit(limiter))
    assert statuses(app, *["/four"] * 6) == [200] * 4 + [429] * 2
    assert used(limiter, "9/y") == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("between", [[], [sign_in]])
@pytest.mark.parametrize("middleware", [None, asgi.ReportMiddleware])
def test_the_headers_show_the_tightest_limit_however_the_route_ends(
    limiter, order, between, middleware
):
    dependencies = [inline(limiter, "4/d"), *between, inline(limiter, "100/d")][::order]
    app = build(*dependencies, middleware=middleware)
    replies = [visit(app, f"/?{each}") for each in ("", "how=raises", "number=x", "how=custom", "")]

    assert [each.status_code for each in replies] == [200, 401, 422, 418, 429]
    assert [shown(each) for each in replies] == [("4/d", left) for left in (3, 2, 1, 0, 0)]
    assert SHARED_ERROR.headers is None


@pytest.mark.parametrize(("rate", "tightest"), [("2/d", ("2/d", 1)), ("9/d", ("four", 3))])
def test_a_returned_response_shows_the_tighter_of_middleware_and_dependency(
    limiter, rate, tightest
):
    app = FastAPI()
    app.add_middleware(asgi.RateLimitMiddleware, client=limiter)

    @app.get("/four")
    def page(decision: Annotated[Decision, Depends(inline(limiter, rate))]):
        return Response(headers=decision.headers())

    assert shown(visit(app, "/four")) == tightest


def test_headers_all_lists_the_limits_of_every_check(serve):
    rules = "domain: all\nheaders: all\nlimits: [{name: a, rate: 5/d}, {name: b, rate: 7/d}]"
    limiter = AsyncClient(serve(rules).grpc, domain="all", timeout=10)
    app = build(inline(limiter, "6/d"), middleware=asgi.RateLimitMiddleware, client=limiter)

    listed = visit(app).headers["ratelimit"].split(", ")
    assert [each.split(";")[0] for each in listed] == ['"a"', '"6/d"', '"b"']


@pytest.mark.parametrize("shape", ["middleware and dependency", "dependencies", "asgi", "wsgi"])
def test_a_rule_counts_a_request_once(limiter, blocking_limiter, service, shape):
    twin, send = AsyncClient(service.grpc, domain="test", timeout=10), visit
    if shape == "wsgi":
        app, send = wsgi.RateLimitMiddleware(hello_wsgi, blocking_limiter), visit_wsgi
        app = wsgi.RateLimitMiddleware(app, blocking_limiter)
    elif shape == "dependencies":
        app = build(rate_limit(limiter), rate_limit(twin))
    else:
        inner = build(middleware=asgi.RateLimitMiddleware, client=twin)
        app = asgi.RateLimitMiddleware(
            inner if shape == "asgi" else build(rate_limit(twin)), limiter
        )
    replies = [send(app, "/four") for _ in range(5)]

    assert [each.status_code for each in replies] == [200] * 4 + [429]
    assert [shown(each)[1] for each in replies] == [3, 2, 1, 0, 0]
    assert statuses(app, "/slot", "/slot", send=send) == [200, 200]


def test_a_dependency_has_the_middlewares_attributes_and_its_state(limiter):
    app = FastAPI()
    app.add_middleware(
        asgi.RateLimitMiddleware, client=limiter, attributes=lambda s: {"user": s["query_string"]}
    )

    @app.get("/users")
    def page(decision: Annotated[Decision, Depends(rate_limit(limiter))]):
        return decision.remaining

    assert [visit(app, f"/users?{user}").text for user in "aabc"] == ["1", "0", "1", "1"]


@pytest.mark.parametrize(
    ("terms", "output"),
    [
        ({}, 30),
        ({"cost": {"output": 500}, "estimate": True}, 30),
        ({"estimate": True}, 30),
        ({"cost": {"output": 500}}, 500),
    ],
)
def test_the_cost_header_counts_once_beside_the_middleware(limiter, terms, output):
    app = build(rate_limit(limiter, **terms), middleware=asgi.RateLimitMiddleware, client=limiter)
    assert statuses(app, "/chat?how=returns") == [200]

    usages = asyncio.run(limiter.usage({"host": "app", "path": "/chat"}))
    assert [each.used for each in usages] == pytest.approx([output, 2], abs=0.01)


def test_a_rules_response_arrives_as_written(limiter):
    app = build(rate_limit(limiter))
    written, dropped, plain = (visit(app, path) for path in ("/written", "/dropped", "/plain"))

    assert (written.status_code, written.text) == (402, '{"pay": 1} ')
    assert (written.headers["content-type"], written.headers["x-why"]) == (
        "application/json",
        "plan",
    )
    assert (shown(written), dropped.text) == (("written", 0), "")
    assert plain.json() == {"detail": "Too Many Requests"}


def test_an_applications_own_handler_for_the_status_still_answers(limiter):
    app = build(rate_limit(limiter))
    app.add_exception_handler(429, lambda _, error: PlainTextResponse(f"<{error.detail}>", 429))
    reply = visit(app, "/worded")

    assert (reply.text, shown(reply)) == ("<Slow down.>", ("worded", 0))


def test_a_websocket_in_a_router_is_refused_as_written(limiter):
    app, router = FastAPI(), APIRouter()

    @router.websocket("/{name}", dependencies=[Depends(rate_limit(limiter, limit=Limit("1/d")))])
    async def talk(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")

    app.include_router(router, dependencies=[Depends(rate_limit(limiter))])
    with TestClient(app).websocket_connect("/open") as socket:
        assert socket.receive_text() == "hello"
    for path, body in ("/written", '{"pay": 1} '), ("/open", '{"detail":"Too Many Requests"}'):
        with pytest.raises(WebSocketDenialResponse) as refusal:
            TestClient(app).websocket_connect(path).__enter__()
        assert refusal.value.text == body


def test_each_route_has_its_own_bucket_under_its_shortest_distinct_name():
    limiter = FakeAsyncClient()
    limited = [Depends(rate_limit(limiter, limit=Limit("2/h")))]

    def with_index(owner, path="/", method="GET", dependencies=limited):
        owner.add_api_route(
            path, lambda: 0, name="index", methods=[method], dependencies=dependencies
        )
        return owner

    app, shared = FastAPI(), with_index(APIRouter())
    app.include_router(with_index(APIRouter()), prefix="/users")
    app.include_router(shared, prefix="/v1")
    app.include_router(shared, prefix="/v2")
    app.include_router(with_index(APIRouter(), "/alone"), prefix="/a")
    app.include_router(with_index(APIRouter(), "/alone", dependencies=[]), prefix="/b")
    with_index(with_index(app, "/both"), "/both", "POST")
    app.mount("/t/{tenant}", asgi.ReportMiddleware(with_index(FastAPI())))
    statuses(app, "/users/", "/v1/", "/v2/", "/a/alone", "/t/x/", "/t/y/", "/both")
    visit(app, "/both", "POST")

    assert [call.attributes["route"] for call in limiter.calls] == [
        *("/users/ index", "/v1/ index", "/v2/ index", "/alone index"),
        *("/t/{tenant}/ index", "/t/{tenant}/ index", "/both index GET", "/both index POST"),
    ]


@pytest.mark.parametrize("shape", ["inline", "rules", "middleware"])
def test_attributes_may_come_from_an_async_function(limiter, shape):
    async def user(request):
        await asyncio.sleep(0)
        return {"user": request["query_string"]}

    if shape == "middleware":
        app = build(middleware=asgi.RateLimitMiddleware, client=limiter, attributes=user)
    else:
        app = build(rate_limit(limiter, user, limit=Limit("2/d") if shape == "inline" else None))
    assert statuses(app, *[f"/users?{user}" for user in "aaab"]) == [200, 200, 429, 200]


def test_an_async_function_that_nothing_would_await_is_refused_at_once(limiter, blocking_limiter):
    for make in (
        lambda: wsgi.RateLimitMiddleware(hello_wsgi, blocking_limiter, attributes=sign_in),
        lambda: asgi.RateLimitMiddleware(build(), limiter, priority=sign_in),
        lambda: ratelimit(key=sign_in, rate="1/m")(hello_wsgi),
        lambda: ratelimit(key="ip", rate=sign_in)(hello_wsgi),
    ):
        with pytest.raises(TypeError, match="must be a plain function"):
            make()


@pytest.mark.parametrize(("keeps_route", "second"), [(False, 429), (True, 200)])
def test_attributes_take_the_place_of_the_route(limiter, keeps_route, second):
    def user(request):
        return {"user": "kim", "route": request.scope["route"].path if keeps_route else None}

    app = FastAPI(dependencies=[Depends(rate_limit(limiter, user, limit=Limit("1/d")))])
    for path in "/a/{number}", "/b":
        app.add_api_route(path, lambda: 0)
    assert statuses(app, "/a/1", "/b", "/a/2") == [200, second, 429]
