"""Seeded random traffic through the real Lua."""

from dataclasses import replace
from math import inf
from random import Random

import pytest

from ratekeeper_server.charges import CLEAR, FORCE, REDEEM, REFUND, TAKE
from ratekeeper_server.model import Algorithm, Calendar
from tests.lua.calls import ALGORITHMS, RECEIPT, START_US, Lua, Request, limit
from tests.lua.reference import Reference

RATES = [
    *("0/s", "1/s", "3/s", "5/m", "7/h", "20/10s", "13/777ms", "100/d", "1/y"),
    *("1000003/y", "999999937/d", "7000001/s", "50000000/s", "999999999989/mo"),
]
SEEDS = range(12)


def random_limit(random, algorithm, name, **fields):
    made = limit(algorithm, random.choice(RATES), counter=name, **fields)
    if algorithm.endswith("bucket") and made.count and random.random() < 0.5:
        made = replace(made, size=random.choice([1, 5, made.count * 3]))
    if algorithm != "semaphore" and random.random() < 0.3:
        made = replace(made, count_denied=True)
    if random.random() < 0.2:
        made = replace(made, block_us=random.choice([1000, made.period_us or made.lease_us]))
        if random.random() < 0.5:
            lengths = (made.block_us // 4, made.block_us // 2, made.block_us)
            made = replace(made, growing_bans_us=lengths)
    return made


def random_cost(random, made):
    return random.choice([0, 1, 1, 1, 2, random.randint(0, made.size // 3 + 1), made.size + 1])


def random_step_us(random, made):
    period = made.period_us or made.lease_us
    each = period // max(made.size, 1)
    return random.choice([0, 0, 1, each, each + 1, random.randrange(period // 4), period])


def random_batches(random, limits, count):
    """(time, requests) with every kind of charge, some of them to the same key."""
    now = START_US + random.randrange(10**9)
    for _ in range(count):
        now += random_step_us(random, random.choice(limits)) % (20 * 86_400 * 10**6)
        requests = []
        for _ in range(random.choice([1, 1, 3, 8])):
            charges = []
            for made in random.choices(limits, k=random.choice([1, 1, 2, 4])):
                leased = made.algorithm is Algorithm.semaphore
                action = TAKE if leased else random.choice([TAKE] * 8 + [REFUND, FORCE])
                subject = random.choice([b"a", b"a", b"b"])
                charges.append((made, subject, random_cost(random, made), action))
            if not leased and random.random() < 0.05:
                charges = [(made, subject, 0, CLEAR)]
            requests.append(Request(charges, max_delay_us=random.choice([0, 10**6, inf, inf])))
        yield now, requests


def mixed_limits(random):
    kinds = [{}, {}, {}, {"shadow": True}, {"quota": True}, {"peer": True}]
    return [
        random_limit(random, random.choice(ALGORITHMS), b"%d" % index, **random.choice(kinds))
        for index in range(4)
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "mixed"])
def test_results_equal_the_reference(db, algorithm, seed):
    random = Random(f"{algorithm}{seed}")
    limits = (
        mixed_limits(random) if algorithm == "mixed" else [random_limit(random, algorithm, b"")]
    )
    lua, reference = Lua(db), Reference()
    for now, requests in random_batches(random, limits, 60):
        expected = [reference.decide(request, now) for request in requests]
        assert lua.batch(requests, now) == expected


@pytest.mark.parametrize("day", [1, 17, 29, 30, 31])
@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "America/Havana", "Australia/Lord_Howe"])
def test_billing_months_equal_the_reference_over_month_ends_and_clock_changes(db, zone, day):
    made = limit("fixed_window", "3/mo", calendar=Calendar(zone, months=1, day=day))
    random, lua, reference = Random(f"{zone}{day}"), Lua(db), Reference()
    now, request = START_US, Request([(made, b"", 1, TAKE)])
    while now < START_US + 800 * 86_400 * 10**6:  # That includes a leap day.
        expected = reference.decide(request, now)
        assert lua.batch([request], now) == [expected]
        reset_us = expected[0][3]
        now += random.choice([0, reset_us // 2, reset_us - 1, reset_us])


@pytest.mark.parametrize("days", [(1, 17), (17, 1), (31, 30), (5, 12, 28)])
def test_callers_that_disagree_about_the_start_day_still_get_a_new_month(db, days):
    calendars = [Calendar("UTC", months=1, day=day) for day in days]
    limits = [limit("fixed_window", "100/mo", calendar=c, has_start_day=True) for c in calendars]
    lua, requests = Lua(db), [Request([(each, b"", 1, TAKE)]) for each in limits]
    for day in range(400):  # No month has more than 93 requests, so none is refused.
        replies = lua.batch(requests, START_US + day * 86_400 * 10**6)
        assert [reply[0][0] for reply in replies] == [0] * len(days), day


@pytest.mark.parametrize("seed", SEEDS)
def test_a_batch_equals_its_requests_one_by_one(db, seed):
    random = Random(seed)
    limits = mixed_limits(random)
    # The same counters under other rates, as a reload brings.
    limits += [random_limit(random, each.algorithm.name, each.counter) for each in limits]
    together, apart = Lua(db, "together"), Lua(db, "apart")
    for now, requests in random_batches(random, limits, 80):
        for request in requests:  # one request sees one version of the rules
            request.charges = list({c[0].counter: c for c in request.charges}.values())
        assert together.batch(requests, now) == [apart.batch([r], now)[0] for r in requests]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_waiting_retry_after_passes_and_waiting_less_does_not(db, algorithm):
    random, lua, checked = Random(algorithm), Lua(db), 0
    for round_ in range(30):
        # An early try would earn a new ban.
        made = replace(random_limit(random, algorithm, b"%d" % round_), block_us=0)
        now = START_US + random.randrange(10**9)
        for _ in range(20):
            now += random_step_us(random, made) // 50
            cost = random.choice([random_cost(random, made), made.size // 2 + 1])
            [[result]] = lua.batch([Request([(made, b"", cost, TAKE)])], now)
            if result.allowed or result.never:
                continue
            # The early try must not itself be counted.
            probe = Request([(replace(made, count_denied=False), b"", cost, TAKE)])
            assert not lua.batch([probe], now + result.wait_us - 1)[0][0].allowed
            now += result.wait_us
            assert lua.batch([probe], now)[0][0].allowed
            checked += 1
    assert checked > 50


@pytest.mark.parametrize("seed", SEEDS)
def test_a_refused_request_takes_nothing(db, seed):
    random, lua = Random(seed), Lua(db)
    limits = [
        limit(each, f"{random.randint(3, 30)}/m", counter=each.encode()) for each in ALGORITHMS
    ]
    looks = [Request([(each, b"", 0, TAKE)]) for each in limits]
    refusals = 0
    for step in range(100):
        now = START_US + step * 10**6
        request = Request(
            [(each, b"", random.randint(1, 4), TAKE) for each in random.sample(limits, 3)]
        )
        before = lua.batch(looks, now)
        if not lua.batch([request], now)[0][0].allowed:
            refusals += 1
            assert lua.batch(looks, now) == before
    assert refusals


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("algorithm", ["sliding_log", "sliding_window"])
def test_a_settled_refund_comes_off_the_request_that_was_charged(db, algorithm, seed):
    """Afterwards the limit behaves as if the true cost had been known from the start."""
    random, lua = Random(seed), Lua(db)
    estimated, known = (limit(algorithm, "100000/m", counter=name) for name in (b"a", b"b"))
    now, unsettled = START_US, []
    for step in range(150):
        now += random.choice([0, 1, 500_000, 4_000_000])
        # A window's part keeps the time of a request that comes to nothing.
        cost = random.randint(algorithm == "sliding_window", 2)
        receipt = (RECEIPT, b"%d" % step)
        requests = [
            Request([(estimated, b"", cost + 7, TAKE), (*receipt, 1, TAKE)]),
            Request([(known, b"", cost, TAKE)]),
        ]
        unsettled.append(Request([(*receipt, 0, REDEEM), (estimated, b"", 7, REFUND)]))
        if random.random() < 0.2:
            random.shuffle(unsettled)
            looks = [Request([(each, b"", 0, TAKE)]) for each in (estimated, known)]
            *_, first, second = lua.batch(requests + unsettled * 2 + looks, now)
            assert first == second
            unsettled = []
        else:
            lua.batch(requests, now)
