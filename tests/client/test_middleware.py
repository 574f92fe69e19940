"""The middlewares and the FastAPI dependency, under real servers."""

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from harness.processes import wait_until
from tests.calls import counters_in
from tests.client.web import web_server

RULES = """
domain: test
access: [{deny: 192.0.2.66}]
limits:
  - {name: api, when: {path: /api/*, app: mine}, per: "header:X-Api-Key", rate: 2/d}
  - {name: home, when: {path: /home, method: GET, host: 127.0.0.1}, per: client_ip, rate: 2/d}
  - {name: bots, when: {"query:bot": 1}, rate: 0/s, response: {redirect: /challenge}}
  - {name: streams, when: {path: [/stream, /crash]}, concurrency: 1}
"""
APPS = {
    "asgi": ("uvicorn", "fastapi_app:with_middleware"),
    "dependency": ("uvicorn", "fastapi_app:with_dependency"),
    "wsgi": ("gunicorn", "flask_app:app"),
}


@pytest.fixture(scope="module", params=APPS)
def running(request, shared_instance, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    with web_server(folder, *APPS[request.param], shared_instance.grpc) as http:
        http.kind, http.finish = request.param, folder / "finish"
        yield http


@pytest.fixture
def http(running, db):
    running.finish.unlink(missing_ok=True)
    yield running
    running.finish.touch()


def test_requests_are_limited_by_their_attributes(http):
    replies = [http.get("/%61pi/items", headers={"X-Api-Key": "a"}) for _ in range(6)]

    assert [each.status_code for each in replies] == [200] * 2 + [429] * 4
    assert replies[0].headers["ratelimit"].startswith('"api";r=1;')
    assert replies[0].headers["ratelimit-policy"] == '"api";q=2;w=86400'
    assert int(replies[-1].headers["retry-after"]) == pytest.approx(43_200, abs=30)
    assert http.get("/api/items", headers={b"X-Api-Key": b"\xff"}).status_code == 200

    redirected = http.get("/page?bot=1")
    assert (redirected.status_code, redirected.headers["location"]) == (302, "/challenge")


def test_a_forwarded_address_from_an_untrusted_peer_is_not_believed(http):
    forged = ["192.0.2.1", "192.0.2.66", "192.0.2.3"]

    assert [
        http.get("/home", headers={"X-Forwarded-For": each}).status_code for each in forged
    ] == [200, 200, 429]


@pytest.mark.parametrize("ending", ["finishes", "client leaves"])
def test_a_slot_is_held_for_as_long_as_a_stream(http, db, ending):
    with http.stream("GET", "/stream") as reply:
        lines = reply.iter_lines()
        assert [next(lines) for _ in range(3)] == ["more"] * 3
        assert http.get("/stream").status_code == 429
        if ending == "finishes":
            http.finish.touch()
            list(lines)

    wait_until(lambda: counters_in(db) == 0)


def test_a_crash_frees_its_slot(http, db):
    assert http.get("/crash").status_code == 500
    wait_until(lambda: counters_in(db) == 0)


def test_fastapis_own_features(shared_instance, db, tmp_path):
    with web_server(tmp_path, *APPS["asgi"], shared_instance.grpc) as http:
        replies = [http.get(f"/inline?{n}", headers={"x": str(n)}) for n in range(3)]
        assert [(each.status_code, each.text) for each in replies[:2]] == [(200, "1"), (200, "0")]
        assert replies[2].status_code == 429

        url = f"ws://127.0.0.1:{http.base_url.port}/api/socket"
        for _ in range(2):
            with connect(url) as socket:
                assert socket.recv() == "hello"
        with pytest.raises(InvalidStatus, match="429"):
            connect(url)
