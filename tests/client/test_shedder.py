import asyncio
import time
from statistics import mean

import httpx
import pytest

from bench.shedding import simulate, surge
from ratekeeper import Priority, Shedder, asgi, wsgi


def level(second):
    return sum(second.drop_chances)


def test_it_ignores_a_spike_settles_under_a_surge_and_restores_slowly():
    history = simulate(surge, 1200)
    settled = history[400:660]

    assert not any(map(level, history[:200]))
    assert 0.68 < mean(each.utilisation for each in settled) < 0.82
    assert max(map(level, settled)) - min(map(level, settled)) < 0.15
    assert {
        (each.drop_chances[Priority.TEST], each.drop_chances[Priority.WRITE]) for each in settled
    } == {(1, 0)}
    assert level(history[690]) > 1
    assert level(history[-1]) == 0


def test_critical_requests_are_never_dropped():
    last = simulate(lambda _: 12, 200)[-1]

    assert last.drop_chances == [1, 1, 1, 0]
    assert set(last.served) == {Priority.CRITICAL}


def test_without_a_capacity_it_goes_by_the_processor(monkeypatch):
    now, used = [0], [0]
    monkeypatch.setattr(time, "process_time", lambda: used[0])
    shedder = Shedder(clock=lambda: now[0])
    now[0], used[0] = 100, 50
    assert shedder.admits(Priority.TEST)
    now[0], used[0] = 200, 150
    assert not shedder.admits(Priority.TEST)


@pytest.fixture
def swamped():
    """A shedder that drops tests and reads, but not yet writes."""
    now = [0]
    shedder = Shedder(1, start_after=0, ramp=3, clock=lambda: now[0])
    with shedder.working():
        now[0] = 2
    return shedder


REQUESTS = [("GET", "/"), ("POST", "/"), ("GET", "/pay")]


def test_in_the_wsgi_middleware(swamped):
    def app(environ, start_response):
        start_response("200 OK", [])
        return [b"hello"]

    def priority(environ):
        return Priority.CRITICAL if environ["PATH_INFO"] == "/pay" else None

    transport = httpx.WSGITransport(
        wsgi.RateLimitMiddleware(app, shedder=swamped, priority=priority)
    )
    with httpx.Client(transport=transport, base_url="http://app") as http:
        assert [http.request(*each).status_code for each in REQUESTS] == [503, 200, 200]


def test_in_the_asgi_middleware(swamped):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    def priority(scope):
        return Priority.CRITICAL if scope["path"] == "/pay" else None

    async def send_all():
        transport = httpx.ASGITransport(
            asgi.RateLimitMiddleware(app, shedder=swamped, priority=priority)
        )
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as http:
            return [(await http.request(*each)).status_code for each in REQUESTS]

    assert asyncio.run(send_all()) == [503, 200, 200]
