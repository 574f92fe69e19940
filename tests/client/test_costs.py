"""Named costs, holds that settle, reports and usage, against the real service."""

import asyncio
import gc
import pickle
import time
from contextlib import suppress
from decimal import Decimal

import pytest

from harness.processes import free_port, wait_until
from ratekeeper import AsyncClient, Client, Limit, RateLimited, Unavailable, Usage

RULES = """
domain: test
limits:
  - {name: requests, when: {user: "*"}, per: user, rate: 100/d, algorithm: fixed_window}
  - {name: output, when: {user: "*"}, per: user, rate: 10000/d, algorithm: fixed_window,
     counts: output}
  - {name: usd, when: {user: "*"}, per: user, rate: 25.50/d, algorithm: fixed_window,
     counts: usd, decimals: 6}
  - {name: credit, when: {team: "*"}, per: team, rate: 1/d, algorithm: fixed_window, decimals: 4}
  - {name: login, when: {login: "*"}, per: login, rate: 2/d, reset_on: 2xx}
  - {name: misses, when: {ip: "*"}, per: ip, rate: 2/d, count_on: 404}
  - {name: jobs, when: {job: "*"}, per: job, concurrency: 1}
"""
KIM = {"user": "kim"}
ESTIMATE = {"output": 7800, "usd": 0.117}


@pytest.fixture
def limiter(connect, service):
    return connect(service)


@pytest.fixture
def plain(service):
    with Client(service.grpc, domain="test", timeout=10) as client:
        yield client


def used(limiter, who=KIM):
    return tuple(each.used for each in limiter.usage(who))


def test_named_costs_are_taken_together_and_settled_once(limiter):
    decision = limiter.check(KIM, {"output": 2000, "usd": Decimal("0.031")}, estimate=True)
    assert (decision.limit, decision.remaining) == ("usd", 25.469)
    assert decision.headers()["RateLimit"].startswith('"usd";r=25;')
    assert not limiter.check(KIM, {"output": 9000, "usd": 1})
    assert used(limiter) == (1, 2000, 0.031)

    assert not limiter.settle(decision, {})
    decision = pickle.loads(pickle.dumps(decision))
    assert [limiter.settle(decision, {"output": 312, "usd": 0.007}) for _ in "12"] == [True, False]
    assert limiter.wait(KIM, {"usd": 0.1 + 0.2}, timeout=1)
    assert used(limiter) == (2, 312, 0.307)


def test_a_plain_cost_may_have_a_fraction(limiter):
    team = {"team": "a"}
    decision = limiter.check(team, 0.0042, estimate=True)
    assert decision.remaining == 0.9958
    assert limiter.settle(decision, Decimal("0.001"))
    assert limiter.check(team, 0.0).remaining == 0.999
    assert limiter.check(team, 10**400).reason == "never_fits"
    assert limiter.check(KIM, {"usd": 10**400}).reason == "never_fits"


def test_a_bad_cost_is_named_and_changes_nothing(limiter):
    decision = limiter.check(KIM, ESTIMATE, estimate=True)
    for bad in -1, -0.5, float("nan"), float("inf"), Decimal("NaN"), Decimal("sNaN"):
        costs = {"output": 5, "usd": bad}
        for call, *arguments in (
            (limiter.check, KIM, costs),
            (limiter.settle, decision, costs),
            (limiter.report, decision, 200, costs),
        ):
            with pytest.raises(ValueError, match="the cost 'usd' must be"):
                call(*arguments)
        with pytest.raises(ValueError, match="a cost must be"):
            limiter.check(KIM, bad)
    with pytest.raises(TypeError, match="the cost 'usd' must be an int"):
        limiter.check(KIM, {"usd": "1"})

    assert used(limiter) == (1, 7800, 0.117)
    assert limiter.settle(decision, {"output": 1})
    assert used(limiter) == (1, 1, 0.117)


def test_a_refusal_is_known_only_for_costs_that_are_no_smaller(connect, serve, clock):
    service = serve(RULES)
    limiter = connect(service)
    limiter.check(KIM, {"output": 9000})
    assert not limiter.check(KIM, {"output": 2000, "usd": 1})
    assert limiter.check(KIM, {"output": 500, "usd": 1})
    assert not limiter.check(KIM, {"output": 2000, "usd": 1})
    service.process.kill()
    service.process.wait()

    assert not limiter.check(KIM, {"usd": 1, "output": 2000}).degraded
    assert not limiter.check(KIM, {"output": 2001, "usd": 1, "other": 1})
    for smaller in {"output": 1999, "usd": 9}, {"usd": 1}, 5000:
        assert limiter.check(KIM, smaller)


def test_a_settlement_ends_a_cached_refusal(limiter, clock):
    decision = limiter.check(KIM, ESTIMATE, estimate=True)
    assert not limiter.check(KIM, ESTIMATE)
    limiter.settle(decision, {"output": 360})
    assert limiter.check(KIM, ESTIMATE)


@pytest.mark.parametrize("raises", [False, True])
def test_a_hold_settles_with_what_it_was_last_told(limiter, raises):
    with suppress(KeyError), limiter.hold({**KIM, "job": 1}, ESTIMATE, estimate=True) as decision:
        decision.used_so_far({"output": 100, "usd": 0.002})
        decision.used_so_far({"output": 360})
        with pytest.raises(ValueError, match="'output'"):
            decision.used_so_far({"usd": 9, "output": -1})
        if raises:
            raise KeyError

    assert used(limiter, {**KIM, "job": 1}) == (1, 360, 0.002, 0)
    with pytest.raises(ValueError, match="only within a hold"):
        decision.used_so_far(1)


def test_a_hold_that_is_told_nothing_leaves_its_estimate(limiter):
    with limiter.hold(KIM, ESTIMATE, estimate=True) as decision:
        pass
    assert used(limiter) == (1, 7800, 0.117)
    assert limiter.settle(decision, {"output": 5})

    with limiter.hold(KIM, ESTIMATE, estimate=True) as decision:
        decision.used_so_far({"output": 100})
        assert limiter.settle(decision, {"output": 7})
    assert used(limiter) == (2, 12, 0.234)


@pytest.mark.parametrize(("has_begun", "left"), [(True, (1, 360, 0.117)), (False, (1, 0, 0))])
def test_a_cancelled_hold_is_settled(service, plain, has_begun, left):
    async def cancel():
        limiter, inside = AsyncClient(service.grpc, domain="test", timeout=10), asyncio.Event()

        async def work():
            async with limiter.hold(KIM, ESTIMATE, estimate=True) as decision:
                decision.used_so_far({"output": 360})
                inside.set()
                await asyncio.sleep(60)

        task = asyncio.create_task(work())
        if has_begun:
            await inside.wait()
        else:  # The check is sent in the second turn, and its answer cannot come before a third.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        while task.cancel():  # Some frameworks cancel the clean-up too.
            await asyncio.sleep(0)

    asyncio.run(cancel())
    wait_until(lambda: used(plain) == left)


def test_a_generator_that_is_collected_settles_its_hold(plain):
    who = {**KIM, "job": 1}

    def stream():
        with plain.hold(who, ESTIMATE, estimate=True) as decision:
            decision.used_so_far({"output": 360})
            yield

    cycle = [stream()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    wait_until(lambda: used(plain, who) == (1, 360, 0.117, 0))


def test_a_decorator_takes_named_costs(plain):
    generate = plain.limit(KIM, {"output": 6000})(lambda: "text")

    assert generate() == "text"
    with pytest.raises(RateLimited, match="'output'"):
        generate()


def test_a_report_counts_once(limiter, clock):
    ip, login = {"ip": "a"}, {"login": "kim"}
    decision = limiter.check(ip)
    with pytest.raises(ValueError, match="not an HTTP status"):
        limiter.report(decision, status=4)
    assert [limiter.report(decision, status=404) for _ in range(2)] == [True, False]
    assert used(limiter, ip) == (1,)

    wrong, right, refused = (limiter.check(login) for _ in range(3))
    assert not limiter.report(refused, status=200)
    assert not limiter.report(limiter.check({"team": "a"}), status=200)
    assert not limiter.report(limiter.check({"user": "sam"}, ESTIMATE), status=200)
    limiter.report(wrong, status=401)
    assert not limiter.check(login)
    limiter.report(right, status=200)
    assert limiter.check(login).remaining == 1

    assert limiter.report(limiter.check(KIM), costs={"output": 312, "usd": Decimal("0.007")})
    assert used(limiter) == (1, 312, 0.007)


def test_reports_and_holds_are_recorded_after_an_outage(connect, serve):
    service = serve(RULES)
    limiter = connect(service)
    missed = limiter.check({"ip": "a"})
    with limiter.hold(KIM, ESTIMATE, estimate=True) as decision:
        decision.used_so_far({"output": 360})
        service.process.kill()
        service.process.wait()
    assert not limiter.report(missed, status=404)

    observer = connect(serve(RULES, grpc_port=service.grpc_port))
    wait_until(lambda: used(observer, {**KIM, "ip": "a"}) == (1, 360, 0.117, 1))


def test_usage(limiter, connect):
    limiter.report(limiter.check(KIM), costs={"output": 12_000, "usd": 0.5})
    _, output, usd = limiter.usage(KIM)

    assert output == Usage("output", 12_000, 0, 10_000, output.reset_after, 86_400)
    assert {type(output.used), type(output.remaining), type(output.limit)} == {int}
    assert output.reset_after == pytest.approx(-time.time() % 86_400, abs=30)
    assert (usd.used, usd.remaining, usd.limit, usd.decimals) == (0.5, 25, 25.5, 6)
    assert limiter.usage({}) == []
    limiter.check(KIM, 2, limit=Limit("5/d"))
    assert [each.remaining for each in limiter.usage(KIM, limit=Limit("5/d"))] == [3]
    with pytest.raises(Unavailable):
        connect(f"127.0.0.1:{free_port()}").usage(KIM)
