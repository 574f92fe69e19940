"""examples/envoy, in a real Envoy that asks two instances."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from harness.processes import ROOT, wait_until
from tests.calls import metric
from tests.gateways import Application, envoy


@pytest.fixture
def shop(serve, program, stack, tmp_path):
    instances = [serve(ROOT / "examples/envoy/rules.yaml") for _ in range(2)]
    app = stack.enter_context(closing(Application()))
    ports = {9000: app.server_port, 8081: instances[0].grpc_port, 8082: instances[1].grpc_port}
    url = stack.enter_context(envoy(program("envoy"), tmp_path, "envoy/envoy.yaml", ports))
    http = stack.enter_context(httpx.Client(base_url=url, timeout=30))
    return SimpleNamespace(http=http, app=app, instances=instances)


def test_five_of_seven_logins_pass_over_two_instances(shop):
    replies = [shop.http.post("/login") for _ in range(7)]

    assert [reply.status_code for reply in replies] == [200] * 5 + [429] * 2
    assert [reply.headers["x-ratelimit-remaining"] for reply in replies] == list("4321000")
    assert replies[0].headers["x-ratelimit-limit"] == '5, 5;w=60;name="login"'
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 60
    assert sorted(metric(each, "decisions_total") for each in shop.instances) == [3, 4]


def test_a_header_that_is_not_utf8_is_counted_like_any_other(shop):
    replies = [shop.http.get("/", headers={b"x-api-key": key}) for key in (b"\xff", b"\xfe") * 2]

    assert [reply.headers["x-ratelimit-remaining"] for reply in replies] == [
        *("999", "999", "998", "998")
    ]


def test_slots_are_held_until_the_response_ends(shop, db):
    with ThreadPoolExecutor() as pool:
        slow = [pool.submit(shop.http.get, "/export?slow") for _ in range(2)]
        wait_until(lambda: len(shop.app.waiting) == 2)
        # Envoy ends the stream of a refused request too, which must free nothing.
        assert [shop.http.get("/export").status_code for _ in range(5)] == [429] * 5
        shop.app.proceed.set()
        assert [each.result().status_code for each in slow] == [200, 200]

    wait_until(lambda: db.dbsize() == 0)
    assert shop.http.get("/export").status_code == 200


def test_a_client_that_hangs_up_frees_its_slot(shop, db):
    with socket.create_connection(("127.0.0.1", shop.http.base_url.port)) as client:
        client.sendall(b"GET /export?slow HTTP/1.1\r\nHost: shop\r\n\r\n")
        wait_until(lambda: shop.app.waiting)
        assert db.dbsize() == 1

    wait_until(lambda: db.dbsize() == 0)
