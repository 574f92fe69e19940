"""Both clients, against the real service."""

import asyncio
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest

from harness.processes import wait_until
from ratekeeper import AsyncClient, Client, ConfigurationError, Limit, RateLimited, Reason, _cache
from ratekeeper._transport import Transport
from tests.calls import counters_in, metric

RULES = """
domain: test
access: [{deny: 192.0.2.66}]
limits:
  - {name: users, when: {user: "*"}, per: user, rate: 10/d}
  - {name: strict, when: {strict: "*"}, rate: 1/d, count_denied: true}
  - {name: trial, when: {trial: true}, rate: 1/d, shadow: true}
  - {name: quick, when: {quick: "*"}, rate: 1/300ms}
  - {name: dear, when: {dear: "*"}, rate: 15/s, cost: 10}
  - {name: queue, when: {queue: "*"}, rate: 1/300ms, algorithm: leaky_bucket, burst: 9}
  - {name: long-queue, when: {long: "*"}, rate: 1/h, algorithm: leaky_bucket, burst: 9}
  - {name: jobs, when: {job: "*"}, concurrency: 1, cost: 1}
  - {name: blinks, when: {blink: "*"}, concurrency: 1, lease: 900ms}
  - name: "é\\"\\n"
    when: {page: "*"}
    rate: 0/m
    response: {status: 403, headers: {Retry-After: 7, X-Why: page}}
"""
KIM, JOB = {"user": "kim"}, {"job": 1}


@pytest.fixture
def limiter(connect, service):
    return connect(service)


@pytest.fixture
def sent(monkeypatch):
    """The methods of the gRPC calls made so far."""
    methods = []

    def spying_on(real):
        def spy(self, method, *rest):
            methods.append(method)
            return real(self, method, *rest)

        return spy

    for name in "call", "start":
        monkeypatch.setattr(Transport, name, spying_on(getattr(Transport, name)))
    return methods


def test_a_decision(limiter):
    allowed, refused = limiter.check(KIM, cost=9), limiter.check(KIM, cost=2)

    assert (bool(allowed), allowed.remaining, allowed.retry_after, allowed.reset_after) == (
        True,
        1,
        0,
        77_760,
    )
    assert allowed.headers() == {
        "RateLimit": '"users";r=1;t=8640;a=1;w=8640',
        "RateLimit-Policy": '"users";q=10;w=86400',
    }
    assert (bool(refused), refused.reason, refused.limit, refused.degraded) == (
        False,
        "rate",
        "users",
        False,
    )
    assert refused.retry_after == pytest.approx(8640, abs=30)
    assert 0 <= int(refused.headers()["Retry-After"]) - refused.retry_after < 1
    assert pickle.loads(pickle.dumps(RateLimited(refused))).decision == refused


def test_a_rules_name_and_response_stay_text_in_headers(limiter):
    decision = limiter.check({"page": 1})

    assert (decision.reason, decision.response.status) == (Reason.NEVER_FITS, 403)
    assert decision.headers() == {
        "RateLimit": '"%C3%A9%22%0A";r=0;t=60;a=0;w=60',
        "RateLimit-Policy": '"%C3%A9%22%0A";q=0;w=60',
        "Retry-After": "7",
        "X-Why": "page",
    }


def test_kinds_of_values(limiter):
    same = [42, "42", b"42", ["42"], (42, "42")]
    assert [limiter.check({"user": each}).remaining for each in same] == [9, 8, 7, 6, 5]
    odd = ["\ud800", b"\xff", "", UUID(int=1), "x" * 900_000, 1, True]
    assert [limiter.check({"user": each}).remaining for each in odd] == [9] * len(odd)

    assert limiter.check({"user": None}).reason == Reason.NO_LIMIT
    assert limiter.check({"user": "x" * 2**20}).reason == Reason.TOO_LARGE
    assert [limiter.check({"trial": True}).would_refuse for _ in range(2)] == [(), ("trial",)]
    with pytest.raises(TypeError, match="'user' is a object"):
        limiter.check({"user": object()})
    with pytest.raises(ValueError, match="negative"):
        limiter.check(KIM, cost=-1)


def test_an_inline_limit(limiter):
    assert [limiter.check(KIM, limit=Limit("2/d")).allowed for _ in range(3)] == [True, True, False]
    assert limiter.check(KIM).remaining == 9


def test_mistakes_are_loud_whatever_the_policy(connect, service):
    with pytest.raises(ConfigurationError, match="no rules have the domain `tset`"):
        connect(service, domain="tset").check(KIM)
    with pytest.raises(ConfigurationError, match="is not a rate"):
        connect(service).check(KIM, limit=Limit("often"))
    for wrong in {"on_failure": "close"}, {"timeout": 0}, {"token": "a\nb"}, {"domain": ""}:
        with pytest.raises(ValueError, match="must"):
            connect(service, **wrong)
    with pytest.raises(ValueError, match="HOST:PORT"):
        connect("http://127.0.0.1:8081")


def test_a_hold_is_released_on_return_and_on_an_exception(limiter):
    with (
        limiter.hold(JOB),
        pytest.raises(RateLimited, match="refused by 'jobs'") as caught,
        limiter.hold(JOB),
    ):
        pass
    assert caught.value.decision.headers()["Retry-After"] == "1"

    with pytest.raises(KeyError), limiter.hold(JOB):
        raise KeyError
    assert limiter.check(JOB).remaining == 1


def test_a_hold_outlasts_its_lease(limiter):
    with limiter.hold({"blink": 1}):
        time.sleep(1.5)
        assert not limiter.check({"blink": 1})
    assert limiter.check({"blink": 1})


@pytest.mark.parametrize("turns", [1, 2, 3, None], ids=str)
def test_a_cancelled_hold_is_released(service, db, turns):
    async def cancel():
        limiter, inside = AsyncClient(service.grpc, domain="test", timeout=10), asyncio.Event()

        async def work():
            async with limiter.hold(JOB):
                inside.set()
                await asyncio.sleep(60)

        task = asyncio.create_task(work())
        for _ in range(turns or 0):  # before it is sent, or while it is on its way
            await asyncio.sleep(0)
            time.sleep(0.05)
        if turns is None:
            await inside.wait()
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0.1)

    asyncio.run(cancel())
    wait_until(lambda: counters_in(db) == 0)


def test_a_delay_is_slept(limiter):
    began = time.monotonic()
    decisions = [limiter.check({"queue": 1}) for _ in range(3)]

    assert all(decisions)
    assert time.monotonic() - began >= 0.6


def test_wait(limiter):
    began = time.monotonic()
    assert all(limiter.wait({"quick": 1}, timeout=30) for _ in range(3))
    assert time.monotonic() - began >= 0.6
    assert all(limiter.wait({"dear": 1}, timeout=30) for _ in range(2))


@pytest.mark.parametrize(
    "attributes", [{"strict": 1}, {"long": 1}, {"page": 1}, {"client_ip": "192.0.2.66"}], ids=str
)
def test_wait_gives_up_at_once_if_waiting_cannot_help(limiter, sent, attributes):
    limiter.check(attributes)
    with pytest.raises(RateLimited):
        limiter.wait(attributes, timeout=100)

    assert len(sent) <= 2


def test_settle(limiter):
    decision = limiter.check(KIM, cost=8, estimate=True)

    assert [limiter.settle(decision, 3) for _ in range(2)] == [True, False]
    assert limiter.check(KIM, cost=0).remaining == 7
    assert not limiter.settle(limiter.check({}, estimate=True), 5)
    with pytest.raises(ValueError, match="estimate=True"):
        limiter.settle(limiter.check(KIM), 3)


def test_decorators(service):
    limiter, async_limiter = (
        kind(service.grpc, domain="test", timeout=10) for kind in (Client, AsyncClient)
    )

    @limiter.limit(lambda user: {"user": user, **JOB}, cost=6)
    def export(user):
        return limiter.check(JOB).allowed

    @async_limiter.limit(KIM, cost=4)
    async def fetch():
        return "fetched"

    assert (export("kim"), asyncio.run(fetch())) == (False, "fetched")
    for call in lambda: export(user="kim"), lambda: asyncio.run(fetch()):
        with pytest.raises(RateLimited):
            call()
    with pytest.raises(TypeError, match="AsyncClient"):
        limiter.limit(KIM)(fetch)


def test_a_refusal_is_repeated_for_a_second_at_most(limiter, sent, clock, db):
    limiter.check(KIM, cost=10)
    first = limiter.check(KIM)
    db.flushall()
    clock[0] += 0.9

    assert limiter.check(KIM).retry_after == pytest.approx(first.retry_after - 0.9)
    assert len(sent) == 2
    clock[0] += 0.2
    assert limiter.check(KIM).allowed


def test_no_limit_applies_is_repeated_for_a_second_at_most(limiter, sent, clock):
    assert all(limiter.check({"other": 1}, cost) for cost in (1, 5, 0))
    assert len(sent) == 1
    clock[0] += 1.1
    limiter.check({"other": 1})
    assert len(sent) == 2


def test_the_cache_refuses_no_smaller_cost(limiter, clock):
    assert [limiter.check(KIM, cost).allowed for cost in (8, 5, 1, 1, 1)] == [
        True,
        False,
        True,
        True,
        False,
    ]


def test_attempts_that_count_and_refused_slots_are_never_cached(limiter, sent, clock):
    assert [limiter.check({"strict": 1}).allowed for _ in range(3)] == [True, False, False]
    assert len(sent) == 3

    with limiter.hold(JOB):
        assert not limiter.check(JOB)
    assert limiter.check(JOB)


def test_the_cache_is_bounded_under_many_threads(monkeypatch):
    monkeypatch.setattr(_cache, "MAX_BYTES", 100_000)
    cache = _cache.Cache()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: cache.entry((("user", str(n % 3000)),), None), range(20_000)))

    assert 50_000 < sum(map(_cache._size, cache._entries.values())) == cache._bytes <= 100_000


def test_concurrent_checks_of_one_caller_share_one_call(service, sent):
    async def crowd():
        async with AsyncClient(service.grpc, domain="test", timeout=10) as limiter:
            wrong = limiter.check(KIM, limit=Limit("often"))
            return await asyncio.gather(
                wrong, *[limiter.check(KIM) for _ in range(31)], return_exceptions=True
            )

    wrong, *decisions = asyncio.run(crowd())
    assert (type(wrong), sum(map(bool, decisions)), sent) == (ConfigurationError, 10, ["CheckMany"])


@pytest.mark.parametrize(("callers", "calls"), [(7, 1), (8, 2), (31, 2), (32, 2), (65, 3)])
def test_a_crowd_of_different_callers_keeps_two_calls_under_way(service, sent, callers, calls):
    async def crowd():
        async with AsyncClient(service.grpc, domain="test", timeout=10) as limiter:
            return await asyncio.gather(*[limiter.check({"user": n}) for n in range(callers)])

    assert [each.remaining for each in asyncio.run(crowd())] == [9] * callers
    assert len(sent) == calls


def test_threads_share_one_client(limiter):
    with ThreadPoolExecutor(16) as pool:
        assert sum(pool.map(lambda _: limiter.check(KIM).allowed, range(100))) == 10


def test_calls_are_spread_over_addresses(connect, serve):
    first, second = serve(RULES), serve(RULES)
    # One target with several addresses is what a DNS name comes to.
    for addresses in [first.grpc, second.grpc], [f"ipv4:{first.grpc},{second.grpc}"]:
        limiter, before = (
            connect(addresses),
            [metric(each, "requests_total") for each in (first, second)],
        )
        for n in range(60):
            limiter.check({"user": n})
        assert all(
            metric(each, "requests_total") - was > 15
            for each, was in zip((first, second), before, strict=True)
        )
    assert not connect(f"localhost:{first.grpc_port}").check(KIM).degraded
