"""A rule may name a path with or without the prefix at which its application is mounted."""

import pytest
from fastapi import Depends, FastAPI
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from ratekeeper import asgi, wsgi
from ratekeeper.fastapi import rate_limit
from tests.client.web import hello_wsgi, shown, statuses, visit, visit_wsgi, web_server

RULES = """
domain: test
limits:
  - {name: short, when: {path: /login}, rate: 2/d}
  - {name: long, when: {path: /shop/signup}, rate: 2/d}
  - {name: both, when: {path: [/both, /shop/both]}, rate: 2/d}
  - {name: each, when: {path: /pages/*}, per: path, rate: 2/d}
  - {name: users, when: {path: "/users/{name}"}, per: "param:name", rate: 2/d}
  - {name: closed, when: {path: /x/*}, unless: {path: [/x/short, /shop/x/long]}, rate: 0/s}
  - {name: tenants, when: {path: "/{tenant}/*/report"}, per: "param:tenant", rate: 1/d}
  - name: plans
    when: {path: /bulk}
    rate: 1/d
    cases: [{when: {path: /shop/bulk}, rate: 2/d}]
"""
LIMITED = "/login", "/signup", "/both", "/pages/a", "/pages/b", "/users/a", "/users/b", "/bulk"


def fastapi_app(*dependencies, limiter=None, **options):
    app = FastAPI(dependencies=[Depends(each) for each in dependencies], **options)
    app.get("/{path:path}")(lambda: "hello")
    if limiter:
        app.add_middleware(asgi.RateLimitMiddleware, client=limiter)
    return app


def mounted(app, prefix="/shop", **options):
    outer = FastAPI(**options)
    outer.mount(prefix, app)
    return outer


def assert_rules_hold(get):
    for path in LIMITED:
        assert (path, [get(path).status_code for _ in range(3)]) == (path, [200, 200, 429])
    assert [get(f"/x/{each}").status_code for each in ("short", "long", "other")] == [200, 200, 429]


@pytest.mark.filterwarnings("ignore:.*root_path")
@pytest.mark.parametrize("prefix", ["", "/shop", "/%73hop"])
@pytest.mark.parametrize("shape", ["added", "wrapped", "dependency"])
def test_fastapis_root_path(limiter, shape, prefix):
    if shape == "wrapped":
        app = asgi.RateLimitMiddleware(fastapi_app(root_path="/shop"), limiter)
    elif shape == "added":
        app = fastapi_app(limiter=limiter, root_path="/shop")
    else:
        app = fastapi_app(rate_limit(limiter), root_path="/shop")

    assert_rules_hold(lambda path: visit(app, prefix + path))
    assert statuses(app, "/pages/a", "/shop/pages/a") == [429, 429]


def test_a_mounted_application_within_another_middleware(limiter):
    inner = fastapi_app(rate_limit(limiter), limiter=limiter)
    app = asgi.RateLimitMiddleware(mounted(inner), limiter)
    assert_rules_hold(lambda path: visit(app, "/shop" + path))


@pytest.mark.filterwarnings("ignore:.*root_path")
def test_a_mount_beneath_a_root_path_has_three_names(limiter):
    app = mounted(fastapi_app(limiter=limiter), root_path="/api")
    names = [shown(visit(app, f"/api/shop/{each}"))[0] for each in ("login", "signup")]
    assert names == ["short", "long"]


def test_dispatcher_middleware(blocking_limiter):
    inner = wsgi.RateLimitMiddleware(hello_wsgi, blocking_limiter)
    app = DispatcherMiddleware(hello_wsgi, {"/shop": inner})
    assert_rules_hold(lambda path: visit_wsgi(app, "/shop" + path))


@pytest.mark.filterwarnings("ignore:.*root_path")
@pytest.mark.parametrize("shape", ["tenants are mounts", "tenants are routes"])
def test_a_parameter_that_fits_two_names_comes_from_the_path_as_it_arrived(limiter, shape):
    if shape == "tenants are mounts":
        app = mounted(fastapi_app(limiter=limiter), "/{tenant}")
    else:
        app = fastapi_app(limiter=limiter, root_path="/shop")
    assert statuses(app, *[f"/{tenant}/y/z/report" for tenant in "aba"]) == [200, 200, 429]


def test_an_ambiguous_path_earns_no_exemption(limiter):
    app = mounted(fastapi_app(limiter=limiter))
    paths = "/x/other/%2e%2e/short", "/x/short/%2e%2e/other", "/x/short;a", "/x/SHORT", "/x/long;a"
    assert statuses(app, *[f"/shop{each}" for each in paths]) == [429] * 5


@pytest.mark.parametrize(
    ("server", "app", "options", "env", "prefix"),
    [
        ("uvicorn", "fastapi_app:with_middleware", ["--root-path", "/shop"], {}, ""),
        ("gunicorn", "flask_app:app", [], {"SCRIPT_NAME": "/shop"}, "/shop"),
        ("uvicorn", "django_app:asgi_with_rules", [], {"FORCED": "/shop"}, "/shop"),
        ("gunicorn", "django_app:wsgi_with_rules", [], {"FORCED": "/shop"}, ""),
    ],
)
def test_under_real_servers(service, tmp_path, server, app, options, env, prefix):
    with web_server(tmp_path, server, app, service.grpc, *options, **env) as http:
        assert_rules_hold(lambda path: http.get(prefix + path))
