"""The on-call operations on limits that applications bring."""

import json

import httpx
import pytest

from harness.processes import wait_until
from harness.topologies import local_cluster
from ratekeeper import Client, Limit
from ratekeeper._endpoint import _probe
from ratekeeper.httpx import PacedTransport
from ratekeeper.v1.limiter_pb2 import CheckRequest
from ratekeeper_server.store.inline_uses import MOST_SEEN_AGAIN, MOST_SEEN_ONCE
from tests import command_line
from tests.admin import result, run
from tests.calls import check_many, check_request
from tests.client.web import web_server

RULES = "{domain: test, limits: [{name: api, per: user, rate: 2/d}]}"
API = Limit("2/d", name="api")
ANN, BOB = {"user": "ann-secret"}, {"user": "bob-secret"}


@pytest.fixture
def connect(stack, monkeypatch):
    monkeypatch.setattr("ratekeeper._cache.TRUSTED_FOR", 0)  # Each check must reach the service.

    def connect(service, domain="test"):
        client = Client(service.grpc, domain=domain, timeout=10)
        stack.callback(client.close)
        return client

    return connect


def call(service, operation, domain="test", **fields):
    url = f"http://{service.admin}/api/{operation}"
    answer = httpx.post(url, json={"domain": domain, **fields}, timeout=30)
    assert answer.status_code == 200, answer.text
    return answer.json()


def labels(answer):
    return sorted(each["limit"] for each in answer["limits"])


def await_listing(service, count, domain="test"):
    wait_until(lambda: call(service, "rules", domain)["total"] == count)


def passes(client, caller, times, limit=API):
    return sum(client.check(caller, limit=limit).allowed for _ in range(times))


@pytest.mark.parametrize("is_cluster", [False, True])
def test_an_instance_that_never_saw_a_limit_reaches_it(
    serve, connect, stack, tmp_path, redis_url, is_cluster
):
    url = stack.enter_context(local_cluster(tmp_path))[0] if is_cluster else redis_url
    client = connect(serve(RULES, redis=url), "app")
    assert (passes(client, ANN, 3), passes(client, BOB, 3)) == (2, 2)
    other = serve(RULES, redis=url)
    await_listing(other, 1, "app")

    assert "(inline) api  2/d, token_bucket  user" in run(other, "limits app").stdout
    assert "0 of 2" in run(other, "inspect app user=ann-secret").stdout
    assert labels(result(other, "reset app user=ann-secret")) == ["(inline) api"]
    assert (passes(client, ANN, 3), passes(client, BOB, 1)) == (2, 0)
    result(other, "override set app user=ann-secret --rate 5/d")
    wait_until(lambda: client.check(ANN, 0, limit=API).remaining)
    assert (passes(client, ANN, 4), passes(client, BOB, 1)) == (3, 0)
    result(other, "reset app --limit api --everyone")
    wait_until(lambda: client.check(BOB, 0, limit=API).remaining)
    assert passes(client, BOB, 3) == 2


def test_overrides_are_exported_imported_and_removed(serve, connect, db):
    service = serve(RULES)
    client = connect(service, "app")
    assert passes(client, ANN, 3) == 2
    lines = [{"attributes": ANN, "exempt": True}, {"attributes": BOB, "block": True}]
    text = "\n".join(json.dumps(each | {"domain": "app"}) for each in lines)
    assert result(service, "override import -", input=text)["imported"] == 2
    exported = run(service, "override export").stdout
    assert result(service, "override remove app user=ann-secret") == {"removed": 1}
    assert (passes(client, ANN, 1), passes(client, BOB, 1)) == (0, 0)

    db.flushall()
    assert result(service, "override import -", input=exported)["imported"] == 2
    assert (passes(client, ANN, 5), passes(client, BOB, 1)) == (5, 0)
    wait_until(lambda: passes(client, ANN, 1) and call(service, "rules", "app")["total"])
    assert {each["state"] for each in result(service, "override list")["overrides"]} == {"active"}
    assert not any(b"secret" in db.dump(key) for key in db.scan_iter())


def test_a_rule_and_an_inline_limit_with_one_name_stay_apart(serve, connect, write):
    service = serve(RULES)
    client = connect(service)
    assert (passes(client, ANN, 3), passes(client, ANN, 3, None)) == (2, 2)
    assert labels(call(service, "inspect", attributes=ANN)) == ["(inline) api", "api"]

    call(service, "reset", limit="api", everyone=True)
    assert (passes(client, ANN, 3), passes(client, ANN, 3, None)) == (0, 2)
    call(service, "override_set", limit="(inline) api", attributes=ANN, exempt=True)
    assert (passes(client, ANN, 3), passes(client, ANN, 3, None)) == (3, 0)
    impostor = write(RULES.replace("api", '"(inline) api"'), "impostor.yaml")
    assert "only an inline limit's name" in command_line.run("validate", impostor, code=1)[1]


def test_a_pause_shows_and_ends_with_a_reset(serve, connect):
    service = serve(RULES)
    client = connect(service, "app")
    client.pause({}, 3600, limit=API)
    assert "paused for" in run(service, "inspect app --limit api").stdout
    assert passes(client, {}, 1) == 0
    result(service, "reset app --limit api")
    assert passes(client, {}, 3) == 2


def test_each_of_a_limits_terms_is_shown_and_looking_lifts_no_ban(serve, connect):
    service = serve(RULES)
    client = connect(service, "app")
    passes(client, BOB, 1, Limit("9/d", name="api"))
    assert passes(client, ANN, 3, Limit("2/d", name="api", block_for="1h")) == 2
    for _ in range(2):
        states = call(service, "inspect", "app", attributes=ANN)["limits"]
        assert {each["size"]: bool(each["banned_for"]) for each in states} == {9: False, 2: True}
    assert labels(call(service, "reset", "app", attributes=ANN)) == ["(inline) api"]


def test_the_probe_is_not_listed_and_names_stay_text(serve, connect):
    service = serve(RULES)
    check_many(service, [CheckRequest.FromString(_probe())] * 2)
    passes(connect(service), ANN, 1, Limit("1/d", name="a\x1b[2Jb"))
    assert labels(result(service, "limits")) == ["(inline) a\x1b[2Jb", "api"]
    assert r"a\x1b[2Jb" in run(service, "limits").stdout


def test_a_flood_of_names_is_bounded_and_leaves_the_real_limit(serve, connect, db):
    service = serve(RULES)
    client = connect(service, "app")
    passes(client, ANN, 3)

    def flood(numbers, times):
        for start in numbers[::200]:
            limits = [{"name": f"n{n}", "rate": "1/s"} for n in range(start, start + 200)]
            check_many(
                service, [check_request("user=x", domain="app", limit=e) for e in limits] * times
            )
            call(service, "rules")

    flood(range(1000), 1)
    assert db.zcard("rk1{18}:inline-once") == MOST_SEEN_ONCE
    listed = call(service, "rules", "app")
    assert len(listed["limits"]) == 200 and "(inline) api" in labels(listed)
    assert len(call(service, "inspect", "app", attributes=ANN)["limits"]) > MOST_SEEN_ONCE

    flood(range(1000, 3400), 2)
    assert db.zcard("rk1{18}:inline") == MOST_SEEN_AGAIN
    assert all(db.ttl(key) > 0 for key in db.keys("*:inline*"))
    wait_until(
        lambda: not passes(client, ANN, 1) and call(service, "rules", "app", search="api")["total"]
    )


def test_an_outage_is_not_taken_for_an_unknown_domain(serve, proxy):
    service = serve(RULES, redis=proxy.url)
    assert run(service, "inspect app user=1").returncode == 2
    proxy.close()
    assert run(service, "inspect app user=1").returncode == 3
    listed = run(service, "limits")
    assert "api" in listed.stdout and "warning" in listed.stderr


def test_a_django_shop_unblocks_a_customer(serve, stack, tmp_path):
    service = serve(RULES)
    http = stack.enter_context(
        web_server(tmp_path, "gunicorn", "django_app:wsgi", service.grpc, NO_CACHE="1")
    )
    visits = {
        "user=42": [
            lambda: http.get("/function", headers={"x-user": "42"}),
            lambda: http.get("/async", headers={"x-user": "42"}),
        ],
        "client_ip=127.0.0.1": [lambda: http.get("/function"), lambda: http.get("/class")],
        "get:q=shoes": [lambda: http.get("/query?q=shoes")],
        "post:name=kim": [lambda: http.post("/unsafe", data={"name": "kim"})],
        "client_ip=192.0.2.7": [lambda: http.get("/header", headers={"x-key": "192.0.2.7"})],
        "key=acme": [lambda: http.get("/callables?tenant=acme")],
    }

    def assert_statuses(sends, *expected):
        for send in sends:
            assert tuple(send().status_code for _ in expected) == expected

    for caller, sends in visits.items():
        assert_statuses(sends, 200, 200, 403)
        result(service, f"reset django {caller}")
        assert_statuses(sends, 200)
        result(service, f"override set django {caller} --block")
        assert_statuses(sends, 403)
        result(service, f"override remove django {caller}")

    everyone = result(service, "reset django --limit unsafe --everyone")
    assert labels(everyone) == ["(inline) 2/86400s at unsafe DELETE PATCH POST PUT"]
    assert_statuses(query := visits["get:q=shoes"], 200, 403)
    result(service, "override set django key=shoes --limit query --rate 1000/d")
    assert_statuses(query, 200)


@pytest.mark.parametrize(
    ("key", "address"),
    [("192.0.2.0/24", "192.0.2.7"), ("2001:db8::/48", "2001:DB8:0:1::7"), ("::/64", "::1")],
)
def test_an_address_is_masked_as_django_does(serve, connect, key, address):
    service = serve(RULES)
    limit = Limit("2/86400s", algorithm="fixed_window", count_denied=True)
    passes(connect(service, "django"), {"group": "login", "methods": "", "key": key}, 1, limit)
    [state] = call(service, "inspect", "django", attributes={"client_ip": address})["limits"]
    assert (state["caller"], state["used"]) == (f"key={key}", 1)


def test_an_address_is_unblocked_on_fastapi_routes_without_naming_them(serve, stack, tmp_path):
    service = serve("domain: test")
    http = stack.enter_context(
        web_server(tmp_path, "uvicorn", "fastapi_app:with_reports", service.grpc, NO_CACHE="1")
    )
    assert [http.get("/inline").status_code for _ in range(3)] == [200, 200, 429]
    for words in "", "route=/inline", "--limit /inline":
        [label] = labels(result(service, f"reset test client_ip=127.0.0.1 {words}"))
        assert " at /inline" in label
        assert [http.get("/inline").status_code for _ in range(3)] == [200, 200, 429]
    assert run(service, "reset test client_ip=127.0.0.1 route=/other").returncode == 2


def test_a_route_is_found_in_each_of_its_spellings(serve, connect):
    service = serve("domain: test")
    client = connect(service)
    for route in "/a index", " index", "/a index GET,PUT shop.views", "//api.test/a index":
        passes(client, {"route": route, "client_ip": "192.0.2.7"}, 1)
    address = {"client_ip": "192.0.2.7"}
    assert [e["used"] for e in call(service, "inspect", attributes=address)["limits"]] == [1] * 4
    assert len(call(service, "reset", attributes=address, limit="/a")["limits"]) == 2


def test_a_route_is_found_by_the_url_that_a_customer_reports(serve, connect):
    service = serve("domain: test")
    client, address = connect(service), {"client_ip": "192.0.2.7"}
    items, item, cats, dogs, files, home, user = routes = [
        *("/items/list listing", "/items/{number} item", "/v1/cats/list index"),
        *("/v1/dogs/list index GET,PUT", "/files/{rest:path} file", "/ home", "/users/ users"),
    ]
    for route in routes:
        passes(client, {"route": route, **address}, 1)
    meanings = {
        **dict.fromkeys(["/items/list", "/v1/items/list", "/api/v1/items/list/"], (items,)),
        **dict.fromkeys(["/cats/list", "/v1/cats/list", "/api/v1/cats/list"], (cats,)),
        "https://shop.test/api/v1/items/7?full=1": (item,),
        "/api/files/a/b.txt": (files,),
        "/api/": (home,),
        "/api/users": (user,),
        "/api/users/": (user,),
        "listing": (items,),
        "index": (cats, dogs),
    }
    for word, meant in meanings.items():
        found = labels(call(service, "reset", attributes=address, limit=word))
        assert found == [f"(inline) api at {each}" for each in meant], word

    unknown = run(service, "reset test client_ip=192.0.2.7 --limit /api/v1/birds/song")
    assert unknown.returncode == 2 and "` and 1 more, as `ratekeeper limits`" in unknown.stderr
    assert sum(f"`(inline) api at {each}`" in unknown.stderr for each in routes) == 6


def test_a_paced_limit_shows_its_pace_and_its_pause(serve, connect):
    service = serve(RULES)
    client, vendor = connect(service, "app"), httpx.MockTransport(lambda _: httpx.Response(200))
    with httpx.Client(transport=PacedTransport(client, Limit("5/s"), transport=vendor)) as http:
        http.get("http://vendor.test/")
    client.pause({"host": "vendor.test"}, 3600, limit=Limit("5/s"))

    states = call(service, "inspect", "app", attributes={"host": "vendor.test"})["limits"]
    assert {each["terms"]: (each["size"], each["banned_as"]) for each in states} == {
        "paced, a call every 250ms": (None, "paused"),
        "5/s, token_bucket": (5, "paused"),
    }
    for command in "limits app", "inspect app host=vendor.test":
        shown = run(service, command).stdout
        assert "paced, a call every 250ms" in shown and "1,000" not in shown
    call(service, "reset", "app", attributes={"host": "vendor.test"}, limit="5/s")
    assert "paused" not in run(service, "inspect app host=vendor.test").stdout
