"""The Django decorator, under real servers."""

import sys
from concurrent.futures import ThreadPoolExecutor

import django.conf
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.test import RequestFactory, override_settings

from harness.processes import free_port, wait_until
from ratekeeper.django._arguments import ALL, Rule
from tests.client.web import shown, web_server

RULES = "domain: test\nlimits: [{name: loose, rate: 100/d}]"
SERVERS = {"wsgi": ("gunicorn", "django_app:wsgi"), "asgi": ("uvicorn", "django_app:asgi")}
TWO_THEN_BLOCKED = [200, 200, 403]


@pytest.fixture(scope="module", params=SERVERS)
def running(request, shared_instance, tmp_path_factory):
    with web_server(
        tmp_path_factory.mktemp("web"), *SERVERS[request.param], shared_instance.grpc
    ) as http:
        yield http


@pytest.fixture
def http(running, db):
    return running


def three(send, *arguments, **options):
    return [send(*arguments, **options).status_code for _ in range(3)]


def test_every_kind_of_view_has_its_own_count_for_each_user(http):
    for view in "function", "async", "class", "async-class", "async-dispatch":
        for headers in {}, {"x-user": "kim"}:
            assert (view, three(http.get, f"/{view}", headers=headers)) == (view, TWO_THEN_BLOCKED)


def test_keys(http):
    for value in "a", "b":
        assert three(http.get, f"/query?q={value}") == TWO_THEN_BLOCKED
        assert three(http.get, "/header", headers={"X-Key": value}) == TWO_THEN_BLOCKED
        assert three(http.post, "/unsafe", data={"name": value}) == TWO_THEN_BLOCKED
    assert three(http.get, "/unsafe") == [200] * 3


def test_callables_and_a_shared_group(http):
    assert three(http.get, "/callables?tenant=a") == TWO_THEN_BLOCKED
    queries = "tenant=a", "tenant=b", "tenant=a&free-pass"
    assert [http.get(f"/dotted?{each}").status_code for each in queries] == [403, 200, 200]


def test_without_block_the_view_is_told(http):
    assert [http.get("/soft").text for _ in range(3)] == ["False", "False", "True"]


def test_get_usage(http):
    usages = [http.get(f"/usage?{query}").json() for query in ("", "spend", "", "spend", "spend")]

    assert [(each["count"], each["limit"], each["should_limit"]) for each in usages] == [
        *((0, 2, False), (1, 2, False), (1, 2, False), (2, 2, False), (3, 2, True))
    ]


def test_rates_that_are_beyond_the_services_range(http):
    assert three(http.get, "/endless") == [200] * 3
    assert three(http.get, "/forever") == TWO_THEN_BLOCKED
    assert three(http.get, "/negative") == [403] * 3
    for count in sys.maxsize, -1:
        usage = http.get(f"/stated?count={count}").json()
        assert (usage["count"], usage["limit"], usage["should_limit"]) == (0, count, count < 0)


@pytest.mark.parametrize("kind", SERVERS)
def test_the_rules_middleware_shows_a_tighter_decorator(service, tmp_path, kind):
    server, app = SERVERS[kind]
    middleware = "ratekeeper.django.RatelimitMiddleware"
    with web_server(
        tmp_path, server, f"{app}_with_rules", service.grpc, MIDDLEWARE=middleware
    ) as http:
        assert [shown(http.get("/function"))[1] for _ in range(3)] == [1, 0, 0]


def test_the_middleware_answers_with_the_chosen_view(service, tmp_path):
    middleware = "ratekeeper.django.RatelimitMiddleware"
    with web_server(tmp_path, *SERVERS["asgi"], service.grpc, MIDDLEWARE=middleware) as http:
        assert three(http.get, "/async") == [200, 200, 429]
        refusal = http.get("/async", headers={"Origin": "https://page.example"}).headers
        assert "retry-after" in refusal
        assert "Retry-After" in refusal["access-control-expose-headers"]


@pytest.mark.parametrize(("env", "status"), [({}, 403), ({"FAIL_OPEN": "1"}, 200)])
def test_without_the_service(tmp_path, env, status):
    with web_server(tmp_path, *SERVERS["wsgi"], f"127.0.0.1:{free_port()}", **env) as http:
        assert [http.get(view).status_code for view in ("/function", "/async")] == [status] * 2


def test_a_slow_limiter_does_not_hold_up_the_event_loop(serve, proxy, db, tmp_path):
    service = serve(RULES, "--redis-timeout", "60", redis=proxy.url)
    with web_server(tmp_path, *SERVERS["asgi"], service.grpc) as http, ThreadPoolExecutor() as pool:
        proxy.replies_flow.clear()
        slow = pool.submit(http.get, "/async")
        wait_until(db.dbsize)
        assert http.get("/dotted?free-pass").status_code == 200
        assert not slow.done()
        proxy.replies_flow.set()
        assert slow.result().status_code == 200


@pytest.fixture
def resolve():
    if not django.conf.settings.configured:
        django.conf.settings.configure()
    return lambda key="ip", rate="1/s", **meta: Rule("g", None, key, rate, ALL).resolve(
        RequestFactory().get("/", **meta)
    )


@pytest.mark.parametrize(
    ("rate", "ours"),
    [
        ("5/m", "5/60s"),
        ("100/5m", "100/300s"),
        ("100/300", "100/300s"),
        ("5/min", "5/60s"),
        ("5/M", "5/1s"),
        ((3, 9), "3/9s"),
    ],
)
def test_rates(resolve, rate, ours):
    assert resolve(rate=rate)[1].rate == ours


@pytest.mark.parametrize(
    "wrong", [{"rate": "often"}, {"rate": "1/0s"}, {"key": None}, {"key": "cookie:a"}]
)
def test_mistakes(resolve, wrong):
    with pytest.raises(ImproperlyConfigured):
        resolve(**wrong)


def test_addresses(resolve):
    def bucket(address):
        return resolve(REMOTE_ADDR=address)[0]["key"]

    assert list(map(bucket, ["2001:db8::1", "::ffff:192.0.2.1", ""])) == [
        "2001:db8::/64",
        "192.0.2.1/32",
        "",
    ]
    for spelling in (
        "203.0.113.1:5001",
        '"203.0.113.1"',
        "203.000.113.001",
        "[::ffff:203.0.113.1]:80",
    ):
        assert bucket(spelling) == "203.0.113.1/32"
    assert {bucket(each) for each in ("[fe80::1]:5001", "[fe80::1%eth0]", "fe80::1%1")} == {
        "fe80::/64"
    }
    with override_settings(RATELIMIT_IP_META_KEY="HTTP_X_FORWARDED_FOR", RATELIMIT_IPV4_MASK=24):
        assert resolve(HTTP_X_FORWARDED_FOR="1.1.1.1, 192.0.2.9")[0]["key"] == "192.0.2.0/24"
    with override_settings(RATELIMIT_ENABLE=False):
        assert resolve() is None
